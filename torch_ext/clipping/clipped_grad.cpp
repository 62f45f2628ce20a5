#include "torch_ext/clipping/clipped_grad.h"

#include <ATen/ATen.h>
#include <fmt/ranges.h>

#include <array>
#include <span>
#include <unordered_set>

#include "csrc/check.h"
#include "torch_ext/backend.h"
#include "torch_ext/checks.h"
#include "torch_ext/clipping/batch.h"
#include "torch_ext/clipping/custom_functions.h"
#include "torch_ext/clipping/products.h"
#include "torch_ext/clipping/slow_path.h"
#include "torch_ext/clipping/weighted_sums.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

// The first prevents small gradients from underflowing float16. An example that overflows moves on
// to the next. No scale carries over to another example or step, which would depend on the data.
constexpr std::array kFloat16LossScales{0x1p8, 1.0, 0x1p-8, 0x1p-16, 0x1p-24};
constexpr std::array kUnitLossScale{1.0};

constexpr const char* kSingleExampleMethod = "one example at a time";

// Moves the defined `addends` into `sums`.
void merge_sums(std::vector<at::Tensor>& sums, std::vector<at::Tensor>& addends) {
  for (size_t i = 0; i < addends.size(); ++i) {
    if (addends[i].defined()) {
      clipping::accumulate(sums[i], std::exchange(addends[i], {}));
    }
  }
}

// Returns a mask of the real examples that `batch` leaves out, if there may be any.
std::optional<at::Tensor> find_dropped_examples(const clipping::ClippedBatch& batch,
                                                const std::optional<at::Tensor>& mask) {
  at::Tensor is_dropped = batch.clip_factors.get_factors(kAllExamples).eq(0);
  if (mask) {
    is_dropped &= mask->to(is_dropped.device());
  }
  // A captured graph cannot branch, so it runs every loss scale.
  if (is_capturing(is_dropped.device()) || is_dropped.any().item<bool>()) {
    return is_dropped;
  }
  return std::nullopt;
}

// An overflow makes the probe fail, and the slow path would round the other examples differently.
// So they are computed again, with a gradient of zero for the examples that overflowed.
template <typename ClipExamples>
void exclude_overflows(clipping::ClippedBatch& batch, clipping::BackwardPass& pass,
                       const ClipExamples& clip_examples) {
  if (batch.has_slow_path) {
    pass.is_included = batch.clip_factors.get_factors(kAllExamples).ne(0);
    batch = clip_examples(pass.is_included);
  }
}

}  // namespace

ClippedGradSum::ClippedGradSum(std::vector<at::Tensor> params, double max_norm,
                               std::vector<std::string> names)
    : params_(std::move(params)),
      max_norm_(max_norm),
      names_(std::move(names)),
      sums_(params_.size()),
      is_reached_(params_.size()),
      methods_(params_.size(), kSingleExampleMethod) {
  check_max_norm(max_norm);
  check_argument(!params_.empty(), "params is empty: give the parameters to differentiate");
  names_.resize(params_.size());
  std::unordered_set<const void*> seen;
  for (size_t i = 0; i < params_.size(); ++i) {
    std::string& name = names_[i];
    name = name.empty() ? fmt::format("params[{}] (shape {})", i, params_[i].sizes().vec())
                        : fmt::format("parameter '{}'", name);
    check_floating_point(params_[i], name);
    check_same_device(params_[i], name, params_[0], names_[0]);
    check_argument(params_[i].is_leaf(), "{} is computed from other tensors: pass those instead",
                   name);
    check_argument(seen.insert(params_[i].unsafeGetTensorImpl()).second,
                   "{} is listed twice: pass each parameter once", name);
  }
  epsilon_ = get_max_epsilon(params_);
}

size_t ClippedGradSum::add(const at::Tensor& losses, const std::optional<at::Tensor>& mask,
                           bool retain_graph, const GradientCallback& on_gradient,
                           const BackwardHooks& hooks) {
  check_floating_point(losses, "losses");
  check_same_device(losses, "losses", params_[0], names_[0]);
  check_argument(losses.dim() == 1,
                 "losses has shape {}, but must hold one loss per example, in shape [B]: use "
                 "reduction=\"none\", then sum or average over every dimension but the first",
                 losses.sizes().vec());
  const int64_t examples = losses.size(0);
  check_mask(mask, examples);
  check_argument(!mask || mask->device() == losses.device() || !is_capturing(losses.device()),
                 "mask is not on the GPU whose work is being captured, so a replay would not see "
                 "its new values: move it to that device");
  if (examples == 0) {
    emit_all_sums(on_gradient);
    return 0;
  }
  check_argument(losses.requires_grad(),
                 "losses does not depend on any trainable parameter: compute it from the model, "
                 "outside no_grad() and without detach() or item()");

  const c10::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const clipping::Graph graph(torch::autograd::impl::gradient_edge(losses), params_);
  const clipping::HiddenParameterGuard hidden(graph, params_);
  if (hooks.on_custom_function) {
    for (clipping::Node* node : graph.custom_function_nodes()) {
      hooks.on_custom_function(*node);
    }
  }
  const auto loss_scales = graph.uses_dtype(at::kHalf) ? std::span<const double>(kFloat16LossScales)
                                                       : std::span<const double>(kUnitLossScale);
  const double margin = clipping::get_clip_margin(graph, losses);
  std::optional<at::Tensor> pending = mask;
  std::vector<at::Tensor> earlier_sums(params_.size());  // from the larger loss scales
  const auto end_backward = [&] {
    hidden.validate(names_);
    if (hooks.after) {
      hooks.after();
    }
    merge_sums(sums_, earlier_sums);
  };
  for (const double loss_scale : loss_scales) {
    const bool can_retry = loss_scale != loss_scales.back();
    clipping::BackwardPass pass{.losses = losses,
                                .scale = loss_scale,
                                .retain_graph = retain_graph || can_retry,
                                .custom_function_inputs = hidden.get_input_edges(),
                                .runs_user_code = graph.runs_user_code()};
    const clipping::ClipSettings settings{
        .limit = {.max_norm = max_norm_ * (1 - margin), .epsilon = epsilon_},
        .margin = margin,
        .loss_scale = loss_scale};
    if (examples == 1) {
      const clipping::SingleExampleGrad gradient =
          clipping::compute_single_gradient(graph, pass, params_);
      if (can_retry && !std::isfinite(gradient.norm)) {
        continue;
      }
      end_backward();
      clipping::add_single_example(sums_, gradient.parts, params_, settings, mask);
      methods_.assign(params_.size(), kSingleExampleMethod);
      emit_all_sums(on_gradient);
      break;
    }
    const auto clip_examples = [&](const std::optional<at::Tensor>& selection) {
      return clipping::clip_batch({.graph = graph,
                                   .pass = pass,
                                   .params = params_,
                                   .names = names_,
                                   .mask = selection,
                                   .settings = settings});
    };
    clipping::ClippedBatch batch = clip_examples(pending);
    pending = can_retry ? find_dropped_examples(batch, pending) : std::nullopt;
    if (pending) {
      exclude_overflows(batch, pass, clip_examples);
      merge_sums(earlier_sums, batch.slow_path_sums);
      clipping::add_weighted_sums(batch.parameters, batch.clip_factors, earlier_sums,
                                  [](size_t) {});
      continue;
    }
    end_backward();
    add_batch(batch, on_gradient);
    break;
  }
  return graph.compute_signature();
}

void ClippedGradSum::add_batch(clipping::ClippedBatch& batch, const GradientCallback& on_gradient) {
  merge_sums(sums_, batch.slow_path_sums);
  clipping::add_weighted_sums(batch.parameters, batch.clip_factors, sums_, [&](size_t index) {
    if (on_gradient) {
      on_gradient(index, take_sum(index));
    }
  });
  methods_ = std::move(batch.methods);
}

std::vector<at::Tensor> ClippedGradSum::take() {
  std::vector<at::Tensor> sums(params_.size());
  emit_all_sums([&](size_t index, at::Tensor sum) { sums[index] = std::move(sum); });
  return sums;
}

void ClippedGradSum::emit_all_sums(const GradientCallback& on_gradient) {
  for (size_t i = 0; on_gradient && i < params_.size(); ++i) {
    on_gradient(i, take_sum(i));
  }
}

at::Tensor ClippedGradSum::take_sum(size_t index) {
  at::Tensor sum = std::exchange(sums_[index], {});
  const at::Tensor& param = params_[index];
  const at::ScalarType type = widen_type(param.scalar_type());
  if (!sum.defined()) {
    return at::zeros_like(param, type);
  }
  is_reached_[index] = true;
  // Fused optimizers assume that a gradient has its parameter's strides.
  if (sum.scalar_type() != type || sum.strides() != param.strides()) {
    return at::empty_like(param, type).copy_(sum);
  }
  return sum;
}

}  // namespace torchlot
