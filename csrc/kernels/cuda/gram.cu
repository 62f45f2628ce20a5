// Norms from Gram matrices in memory, which a GPU needs only for float64.
#include "csrc/kernels/cuda/collectives.cuh"
#include "csrc/kernels/cuda/kernels.h"

namespace torchlot::cuda {
namespace {

// A block for each example, and a thread for each column.
__global__ void gram_norms_kernel(const __grid_constant__ GramNorms job) {
  __shared__ std::array<NormParts, kWarpsPerBlock> warp_parts;
  const int64_t rows = job.rows;
  for (int64_t example = get_block_index(); example < job.examples; example += get_block_count()) {
    const double* left = static_cast<const double*>(job.left) + (example * rows * rows);
    const double* right = static_cast<const double*>(job.right) + (example * rows * rows);
    NormParts parts{};
    for (int64_t s = get_thread_index(); s < rows; s += kThreadsPerBlock) {
      GramColumn column;
      for (int64_t t = 0; t < rows; ++t) {
        column.add(left[(t * rows) + s], right[(t * rows) + s],
                   get_row_norms(left, right, rows, t));
      }
      column.add_to(parts, get_row_norms(left, right, rows, s), job.bounds);
    }
    parts = reduce_lanes(NormParts{}, parts);
    __syncthreads();  // the previous example's parts have been read
    if (get_lane_index() == 0) {
      warp_parts[get_warp_index()] = parts;
    }
    __syncthreads();
    for (int warp = 0; get_thread_index() == 0 && warp < kWarpsPerBlock; ++warp) {
      job.totals[example] = NormParts::combine(job.totals[example], warp_parts[warp]);
    }
  }
}

}  // namespace

void add_gram_norms(Workspace& workspace, const GramNorms& job) {
  launch_kernel("gram_norms", workspace, job.examples, gram_norms_kernel, job);
}

}  // namespace torchlot::cuda
