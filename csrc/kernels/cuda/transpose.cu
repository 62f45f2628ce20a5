// Converts channels-first images to channels-last. A generic strided copy does not coalesce both
// its loads and its stores.
#include <array>

#include "csrc/kernels/cuda/elements.cuh"
#include "csrc/kernels/cuda/kernels.h"

namespace torchlot::cuda {
namespace {

constexpr int kTile = 64;
constexpr int kRowsPerPass = kThreadsPerBlock / kTile;
constexpr int kPasses = kTile / kRowsPerPass;

constexpr int64_t count_tiles(const Transpose& job) {
  return job.matrices * ceil_div(job.rows, kTile) * ceil_div(job.columns, kTile);
}

template <typename Bits>
__global__ void __launch_bounds__(kThreadsPerBlock, 4)
    transpose_kernel(const __grid_constant__ Transpose job) {
  // The extra column avoids bank conflicts.
  __shared__ std::array<std::array<uint32_t, kTile + 1>, kTile> tile;
  const int64_t tiles_per_row = ceil_div(job.columns, kTile);
  const int64_t tiles_per_matrix = tiles_per_row * ceil_div(job.rows, kTile);
  const int x = get_thread_index() % kTile;
  const int y = get_thread_index() / kTile;
  for (int64_t task = get_block_index(); task < count_tiles(job); task += get_block_count()) {
    const int64_t start = task / tiles_per_matrix * job.rows * job.columns;
    const int64_t top = task % tiles_per_matrix / tiles_per_row * kTile;
    const int64_t left = task % tiles_per_row * kTile;
    const auto height = static_cast<int>(std::min(job.rows - top, int64_t{kTile}));
    const auto width = static_cast<int>(std::min(job.columns - left, int64_t{kTile}));
    const Bits* input =
        static_cast<const Bits*>(job.input) + start + ((top + y) * job.columns) + left + x;
    Bits* output = static_cast<Bits*>(job.output) + start + ((left + y) * job.rows) + top + x;
    const auto values = load_batch<uint32_t, kPasses>(
        input, kRowsPerPass * job.columns,
        x < width ? (height - y + kRowsPerPass - 1) / kRowsPerPass : 0);
    __syncthreads();  // the previous tile has been read
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      tile[y + (pass * kRowsPerPass)][x] = values[pass];
    }
    __syncthreads();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass, output += kRowsPerPass * job.rows) {
      if (const int column = y + (pass * kRowsPerPass); column < width && x < height) {
        *output = static_cast<Bits>(tile[x][column]);
      }
    }
  }
}

}  // namespace

void transpose(Workspace& workspace, const Transpose& job) {
  launch_kernel("transpose", workspace, count_tiles(job),
                job.element_bytes == 2 ? transpose_kernel<uint16_t> : transpose_kernel<uint32_t>,
                job);
}

}  // namespace torchlot::cuda
