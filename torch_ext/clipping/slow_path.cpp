#include "torch_ext/clipping/slow_path.h"

#include <ATen/ATen.h>

#include <array>
#include <cmath>

#include "torch_ext/clipping/privacy_error.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

constexpr int64_t kNoExample = -1;
constexpr std::array kFloat16RetryScales{0x1p-8, 0x1p-16, 0x1p-24};

double compute_norm(const std::vector<at::Tensor>& parts) {
  std::vector<at::Tensor> rows;
  for (const at::Tensor& part : parts) {
    if (part.defined()) {
      const at::Tensor dense = part.is_nested() ? part.values() : materialize_tensor(part);
      rows.push_back(
          (dense.is_complex() ? at::view_as_real(dense.resolve_conj()) : dense).unsqueeze(0));
    }
  }
  return rows.empty() ? 0 : compute_row_norms(rows).item<double>();
}

// The fast path multiplies float16 values in float32, and an example must contribute equally on
// every path. So a weight gradient that overflows is recomputed by `run(scale)` at smaller scales.
template <typename Run>
SingleExampleGrad retry_at_smaller_scales(Run run) {
  SingleExampleGrad gradient;
  for (const double scale : kFloat16RetryScales) {
    gradient.parts = run(scale);
    for (at::Tensor& part : gradient.parts) {
      part = part.defined() ? widen_tensor(part) / scale : part;
    }
    gradient.norm = compute_norm(gradient.parts);
    if (std::isfinite(gradient.norm)) {
      break;
    }
  }
  return gradient;
}

void validate_separable(bool is_finite_without_examples) {
  if (!is_finite_without_examples) {
    throw InseparableError(
        "The batch has non-finite values, and the slow path cannot determine which examples' "
        "gradients they affect. Pass this batch one example at a time, as DPTrainer does.");
  }
}

// Whether the layer output gradients, which the fast path starts from, are finite. If not, the fast
// path would drop the example, and every other path must too.
bool are_layer_grads_finite(const Graph& graph, const BackwardPass& pass,
                            const at::Tensor& loss_weights = {}) {
  return std::isfinite(
      compute_norm(pass.run(ProvenanceAnalysis(graph).get_layer_outputs(), loss_weights)));
}

}  // namespace

SingleExampleGrad compute_single_gradient(const Graph& graph, const BackwardPass& pass,
                                          at::TensorList params) {
  if (!graph.uses_dtype(at::kHalf)) {
    return {.parts = compute_parameter_grads(pass, params)};
  }
  const BackwardPass retaining_pass = pass.with_retained_graph();
  SingleExampleGrad gradient{.parts = compute_parameter_grads(retaining_pass, params)};
  gradient.norm = compute_norm(gradient.parts);
  if (std::isfinite(gradient.norm) || !are_layer_grads_finite(graph, retaining_pass)) {
    return gradient;
  }
  return retry_at_smaller_scales([&](double scale) {
    BackwardPass scaled_pass = retaining_pass;
    scaled_pass.scale *= scale;
    return compute_parameter_grads(scaled_pass, params);
  });
}

SlowPath::SlowPath(const Graph& graph, const Plan& plan, const BackwardPass& pass,
                   at::TensorList params, std::vector<SlowPathRoot> roots)
    : graph_(graph),
      pass_(pass.with_retained_graph()),
      site_roots_(std::move(roots)),
      parameter_count_(params.size()) {
  pass_.custom_function_inputs.clear();
  for (size_t i = 0; i < params.size(); ++i) {
    if (const ClippingPath path = plan.parameters[i].path; path != ClippingPath::kFast) {
      Targets& targets = path == ClippingPath::kFromSites ? from_sites_ : from_losses_;
      targets.edges.push_back(torch::autograd::impl::gradient_edge(params[i]));
      targets.parameter_indices.push_back(i);
    }
  }
}

SingleExampleGrad SlowPath::compute_gradient(int64_t example_index) const {
  SingleExampleGrad gradient = run({.example_index = example_index});
  if (std::isfinite(gradient.norm)) {
    return gradient;
  }
  // The other examples' rows participate with a zero gradient, and 0 * NaN is NaN.
  validate_separable(std::isfinite(run({.example_index = kNoExample}).norm));
  if (!graph_.uses_dtype(at::kHalf)) {
    return gradient;
  }
  SingleExampleGrad rescaled = retry_at_smaller_scales(
      [&](double scale) { return run({.example_index = example_index, .scale = scale}).parts; });
  if (!std::isfinite(rescaled.norm) ||
      are_layer_grads_finite(graph_, pass_, create_one_hot_weights(example_index))) {
    return rescaled;
  }
  validate_separable(are_layer_grads_finite(graph_, pass_, create_one_hot_weights(kNoExample)));
  return gradient;
}

at::Tensor SlowPath::create_one_hot_weights(int64_t example_index) const {
  return (at::arange(pass_.losses.numel()) == example_index).to(at::kDouble);
}

std::vector<at::Tensor> SlowPath::compute_root_grads(Selection selection) const {
  const int64_t example_index = selection.example_index;
  std::vector<at::Tensor> root_grads;
  for (const auto& [site, input_grads, output_grad] : site_roots_) {
    at::Tensor& root_grad = root_grads.emplace_back();
    if (site->single_example) {
      root_grad = site->single_example == example_index ? output_grad.clone() : at::Tensor();
    } else if (input_grads) {
      root_grad = example_index == kNoExample
                      ? input_grads->right().new_zeros(site->input_shape)
                      : input_grads->select_example(example_index).to_dense().squeeze(0);
    } else {
      root_grad = example_index == kNoExample
                      ? at::zeros_like(output_grad)
                      : site->axis.mask_other_examples(example_index, output_grad);
    }
    if (root_grad.defined() && selection.scale != 1) {
      root_grad = root_grad * selection.scale;
    }
  }
  return root_grads;
}

SingleExampleGrad SlowPath::run(Selection selection) const {
  SingleExampleGrad gradient{.parts = std::vector<at::Tensor>(parameter_count_)};
  const auto store_grads = [&](const Targets& targets, const std::vector<at::Tensor>& grads) {
    for (size_t i = 0; i < grads.size(); ++i) {
      gradient.parts[targets.parameter_indices[i]] = materialize_tensor(grads[i]);
    }
  };
  store_grads(from_sites_, run_from_sites(compute_root_grads(selection)));
  if (!from_losses_.edges.empty()) {
    store_grads(from_losses_,
                pass_.run(from_losses_.edges,
                          create_one_hot_weights(selection.example_index) * selection.scale));
  }
  gradient.norm = compute_norm(gradient.parts);
  return gradient;
}

std::vector<at::Tensor> SlowPath::run_from_sites(const std::vector<at::Tensor>& root_grads) const {
  std::vector<Edge> roots;
  std::vector<at::Tensor> grads;
  // One call of an operator's backward function computes the gradients of all its inputs.
  const CaptureSite* evaluated_site = nullptr;
  std::vector<at::Tensor> input_grads;
  for (size_t i = 0; i < site_roots_.size(); ++i) {
    const CaptureSite& site = *site_roots_[i].site;
    at::Tensor grad = root_grads[i];
    if (grad.defined() && !site.has_example_grads) {
      if (evaluated_site == nullptr || evaluated_site->output_edge() != site.output_edge()) {
        std::vector<at::Tensor> output_grads(site.node->num_inputs());
        output_grads[site.output_index] = grad;
        input_grads = (*site.node)(std::move(output_grads));
        evaluated_site = &site;
      }
      grad = input_grads[site.input_index];
    }
    if (grad.defined()) {
      roots.push_back(site.input_edge());
      grads.push_back(grad);
    }
  }
  return run_backward(roots, grads, from_sites_.edges, /*retain_graph=*/true);
}

}  // namespace torchlot::clipping
