#include "torch_ext/clipping/clip_factors.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "torch_ext/backend.h"
#include "torch_ext/clipping/products.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

// A slot of FallbackNorms is one warp's or one thread's. Their total limits the scratch memory.
int64_t count_fallback_slots(const NormAccumulator& norms) {
  constexpr int64_t kMinSlots = 16;
  constexpr int64_t kMaxSlots = 2048;
  constexpr int64_t kTotalSlots = 1 << 17;
  return get_kernels(norms.options().device()).gpu == nullptr
             ? kMinSlots
             : std::clamp(kTotalSlots / norms.example_count(), kMinSlots, kMaxSlots);
}

}  // namespace

ClipFactors::ClipFactors(NormAccumulator norms, std::span<const ParameterGrads> parameters,
                         std::optional<at::Tensor> mask, const ClipSettings& settings)
    : norms_(std::move(norms)), mask_(std::move(mask)) {
  const int64_t examples = norms_.example_count();
  const at::TensorOptions& options = norms_.options();
  results_ = at::empty({kEstimateRow + 1, examples}, options);
  fallback_norms_ = at::empty({examples, count_fallback_slots(norms_)}, options);
  flags_ = at::zeros({1 + ceil_div(examples, sizeof(uint32_t))}, options.dtype(at::kInt));
  auto* flags = static_cast<uint32_t*>(flags_.data_ptr());
  const ClassifyNormsArgs classified{
      .norms = norms_.get_view(settings.limit.max_norm * settings.loss_scale, settings.margin),
      .fallback = {.examples = examples,
                   .statuses = reinterpret_cast<NormStatus*>(flags + 1),
                   .mask = mask_ ? mask_->const_data_ptr<bool>() : nullptr,
                   .has_fallback = flags},
      .estimates = get_row(kEstimateRow),
      .fallback_norms = {.values = fallback_norms_.data_ptr<double>(),
                         .slots = fallback_norms_.size(1)}};
  args_ = {.classified = classified,
           .epsilon = settings.limit.epsilon,
           .loss_scale = settings.loss_scale,
           .norms = get_row(kNormRow),
           .factors = get_row(0)};
  run_kernel(options.device(), &Backend::classify_norms, classified);
  run_fallback_kernel(parameters, {}, [&](Workspace& workspace, const FallbackGrads& job) {
    get_kernels(options.device()).add_fallback_norms(workspace, job, classified.fallback_norms);
  });
  run_kernel(options.device(), &Backend::compute_clip_factors, args_);
}

void ClipFactors::include_slow_path(const at::Tensor& slow_norms) {
  const at::Tensor on_device = slow_norms.to(results_.device());
  ClipFactorsArgs args = args_;
  args.extra_norms = on_device.const_data_ptr<double>();
  run_kernel(results_.device(), &Backend::compute_clip_factors, args);
}

void ClipFactors::run_with_finite_factors(std::vector<at::Tensor> factors,
                                          const std::function<void(at::TensorList)>& use) const {
  const GpuKernels* gpu = get_kernels(results_.device()).gpu;
  if (gpu == nullptr) {
    // The CPU can tell when a copy is needed. Its tensors may be in read-only or shared memory.
    if (may_have_fallback()) {
      const at::Tensor is_excluded = get_factors(kBatchedExamples).eq(0).view({-1, 1, 1});
      for (at::Tensor& factor : factors) {
        factor = factor.flatten(2).masked_fill(is_excluded, 0).view(factor.sizes());
      }
    }
    use(factors);
    return;
  }
  // A copy would cost every step a pass over the factors, so their NaNs are hidden in place.
  std::vector<Factor> arrays;
  int64_t word_count = 0;
  for (const at::Tensor& factor : factors) {
    word_count += HideNonFiniteArgs::count_words(arrays.emplace_back(describe_factor(factor)));
  }
  DeviceWorkspace workspace(results_.device());
  HideNonFiniteArgs args{.fallback = args_.classified.fallback,
                         .arrays = arrays,
                         .marks = workspace.allocate<uint32_t>(word_count * results_.size(1))};
  args.fallback.mask = nullptr;
  gpu->hide_non_finite(workspace, args);
  // A factor may be the user's own batch.
  args.restores = true;
  try {
    use(factors);
  } catch (...) {
    gpu->hide_non_finite(workspace, args);
    throw;
  }
  gpu->hide_non_finite(workspace, args);
}

void ClipFactors::add_fallback_grads(std::span<const ParameterGrads> parameters,
                                     std::span<at::Tensor> sums) const {
  run_fallback_kernel(parameters, sums, [&](Workspace& workspace, const FallbackGrads& job) {
    get_kernels(results_.device()).add_fallback_grads(workspace, job, get_row(kAllExamples));
  });
}

double* ClipFactors::get_row(int64_t row) const {
  return results_.data_ptr<double>() + (row * results_.size(1));
}

bool ClipFactors::may_have_fallback() const {
  return get_kernels(results_.device()).gpu != nullptr ||
         *args_.classified.fallback.has_fallback != 0;
}

void ClipFactors::run_fallback_kernel(
    std::span<const ParameterGrads> parameters, std::span<at::Tensor> sums,
    const std::function<void(Workspace&, const FallbackGrads&)>& run) const {
  std::vector<FactoredGrads> matrices;
  std::vector<at::Tensor> temporaries;
  const auto flush = [&] {
    DeviceWorkspace workspace(results_.device());
    run(workspace, {.fallback = args_.classified.fallback, .matrices = matrices});
    matrices.clear();
    temporaries.clear();
  };
  for (size_t i = 0; i < parameters.size() && may_have_fallback(); ++i) {
    if (!parameters[i].has_form(ExampleGrads::Form::kOuterProducts)) {
      continue;
    }
    const Terms terms = parameters[i].terms();
    const ExampleGrads& products = terms.front();
    const at::Tensor& right = products.unfolding() != nullptr
                                  ? temporaries.emplace_back(products.materialize().stored_right())
                                  : products.stored_right();
    FactoredGrads& matrix = matrices.emplace_back(FactoredGrads{
        .left = describe_factor(products.stored_left()), .right = describe_factor(right)});
    if (!sums.empty()) {
      const at::ScalarType type = widen_type(right.scalar_type());
      sums[i] = is_contiguous_of_type(sums[i], type) ? sums[i] : sums[i].to(type).contiguous();
      matrix.sum = sums[i].data_ptr();
    }
    if (terms.size() > 1) {
      matrix.values = describe_factor(terms[1].stored_right());
      matrix.row_indices =
          temporaries.emplace_back(terms[1].stored_left().contiguous()).const_data_ptr<int64_t>();
    }
    // Only one convolution's patches are in memory at a time.
    if (products.unfolding() != nullptr) {
      flush();
    }
  }
  flush();
}

}  // namespace torchlot::clipping
