#include "csrc/kernels/cuda/collectives.cuh"
#include "csrc/kernels/cuda/elements.cuh"
#include "csrc/kernels/cuda/kernels.h"

namespace torchlot::cuda {
namespace {

constexpr int kBatch = 16;

// A warp for each block of an example's columns. Each lane reads one row's statistics for all.
template <typename T>
__global__ void __launch_bounds__(kThreadsPerBlock)
    layer_norm_grads_kernel(const __grid_constant__ LayerNormGrads job, const T* input,
                            int64_t blocks) {
  using Real = Widened<T>;
  for (int64_t task = get_global_warp_index(); task < job.examples * blocks;
       task += get_global_warp_count()) {
    const int64_t example = task / blocks;
    const int64_t column = (task % blocks * kWarpSize) + get_lane_index();
    const int64_t end = (example + 1) * job.rows;
    Real weight_grad = 0;
    Real bias_grad = 0;
    for (int64_t row = example * job.rows; row < end; row += kBatch) {
      const auto count = static_cast<int>(std::min<int64_t>(end - row, kBatch));
      const int64_t first = (row * job.columns) + std::min(column, job.columns - 1);
      const auto values = load_batch<Real, kBatch>(input + first, job.columns, count);
      const auto grads = load_batch<Real, kBatch>(static_cast<const T*>(job.output_grad) + first,
                                                  job.columns, count);
      const auto own = get_lane_index() < count ? job.get_statistics<Real>(row + get_lane_index())
                                                : RowStatistics<Real>{};
      Real weight_part = 0;
      Real bias_part = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        weight_part += shuffle_from_lane(own, i).compute_weight_grad(values[i], grads[i]);
        bias_part += grads[i];
      }
      weight_grad += weight_part;
      bias_grad += bias_part;
    }
    if (column < job.columns) {
      Real* output = static_cast<Real*>(job.grads) + (example * job.columns) + column;
      output[0] = weight_grad;
      output[job.examples * job.columns] = bias_grad;
    }
  }
}

}  // namespace

void compute_layer_norm_grads(Workspace& workspace, const LayerNormGrads& job) {
  const int64_t blocks = ceil_div(job.columns, kWarpSize);
  std::visit(
      [&]<typename T>(const T* input) {
        launch_kernel("layer_norm_grads", workspace,
                      ceil_div(job.examples * blocks, kWarpsPerBlock), layer_norm_grads_kernel<T>,
                      job, input, blocks);
      },
      job.input);
}

}  // namespace torchlot::cuda
