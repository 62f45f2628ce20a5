#include <ATen/Parallel.h>

#include <algorithm>

#include "csrc/kernels/cpu/chunks.h"
#include "csrc/kernels/cpu/kernels.h"

namespace torchlot::cpu {
namespace {

template <typename T>
void sum_layer_norm_rows(const LayerNormGrads& job, const T* input, int64_t example) {
  using Real = Widened<T>;
  Real* weight_grads = static_cast<Real*>(job.grads) + (example * job.columns);
  Real* bias_grads = weight_grads + (job.examples * job.columns);
  std::fill_n(weight_grads, job.columns, 0);
  std::fill_n(bias_grads, job.columns, 0);
  for (int64_t row = example * job.rows; row < (example + 1) * job.rows; ++row) {
    const T* values = input + (row * job.columns);
    const T* grads = static_cast<const T*>(job.output_grad) + (row * job.columns);
    const auto statistics = job.get_statistics<Real>(row);
#pragma omp simd
    for (int64_t column = 0; column < job.columns; ++column) {
      weight_grads[column] += statistics.compute_weight_grad(values[column], grads[column]);
      bias_grads[column] += static_cast<Real>(grads[column]);
    }
  }
}

}  // namespace

void compute_layer_norm_grads(Workspace&, const LayerNormGrads& job) {
  const int64_t grain = ceil_div(kGrainSize, (2 * job.rows * job.columns) + 1);
  at::parallel_for(0, job.examples, grain, [&](int64_t begin, int64_t end) {
    for (int64_t example = begin; example < end; ++example) {
      std::visit([&](const auto* input) { sum_layer_norm_rows(job, input, example); }, job.input);
    }
  });
}

}  // namespace torchlot::cpu
