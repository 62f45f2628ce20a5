// One batch's clip factors, and the float64 fallback for examples whose norms are unreliable.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "csrc/kernels/backend.h"
#include "torch_ext/clipping/norms.h"
#include "torch_ext/clipping/parameter_grads.h"

namespace torchlot::clipping {

struct ClipSettings {
  ClipLimit limit;  // the clip norm less the margin
  double margin;
  double loss_scale;
};

// Everything stays on the parameters' device, so nothing here synchronizes.
class ClipFactors {
 public:
  // `mask` is on that device.
  ClipFactors(NormAccumulator norms, std::span<const ParameterGrads> parameters,
              std::optional<at::Tensor> mask, const ClipSettings& settings);

  // Each is [examples], in float64. The norms are at the loss scale, and the factors undo it.
  [[nodiscard]] at::Tensor get_factors(ClipFactorRow row) const { return results_[row]; }
  [[nodiscard]] at::Tensor get_norms() const { return results_[kNormRow]; }
  [[nodiscard]] at::Tensor get_estimated_norms() const { return results_[kEstimateRow]; }
  [[nodiscard]] const double* get_data(ClipFactorRow row) const { return get_row(row); }

  [[nodiscard]] bool allows_float_scaling() const {
    return args_.classified.norms.allows_float_scaling;
  }

  // Recomputes the factors, given each example's norm over the parameters on the slow path.
  void include_slow_path(const at::Tensor& slow_norms);

  // Calls `use` with `factors` made finite for the fallback examples, so that a clip factor of zero
  // removes them: 0 * NaN is NaN.
  void run_with_finite_factors(std::vector<at::Tensor> factors,
                               const std::function<void(at::TensorList)>& use) const;

  // Adds the fallback examples' clipped gradients to the sums of parameters with outer products.
  void add_fallback_grads(std::span<const ParameterGrads> parameters,
                          std::span<at::Tensor> sums) const;

 private:
  static constexpr int64_t kNormRow = kClipFactorRowCount;
  static constexpr int64_t kEstimateRow = kNormRow + 1;

  [[nodiscard]] double* get_row(int64_t row) const;
  [[nodiscard]] bool may_have_fallback() const;
  // `sums` may be empty.
  void run_fallback_kernel(std::span<const ParameterGrads> parameters, std::span<at::Tensor> sums,
                           const std::function<void(Workspace&, const FallbackGrads&)>& run) const;

  NormAccumulator norms_;
  std::optional<at::Tensor> mask_;
  at::Tensor results_;
  at::Tensor fallback_norms_;
  at::Tensor flags_;  // FallbackSet's `has_fallback`, and then its `statuses`
  ClipFactorsArgs args_;
};

}  // namespace torchlot::clipping
