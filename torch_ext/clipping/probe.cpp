#include "torch_ext/clipping/probe.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "torch_ext/clipping/example_grads.h"

namespace torchlot::clipping {
namespace {

// Loss weights range from 1 to 2^31, in both signs. float16 lacks the range, and uses signs only.
constexpr int64_t kRadix = 64;
constexpr int64_t kFloat16Radix = 2;

// A row below this multiple of the clip norm may be ignored.
constexpr double kNegligible = 0x1p-80;

// The contribution, in clip norms, that rounding may hide without verification.
constexpr double kMaxHiddenContribution = 1e-3;

at::Tensor encode_digits(const at::Tensor& digits) {
  return at::exp2(digits.div(2, "floor").to(at::kDouble)).round() * (1 - 2 * digits.remainder(2));
}

at::Tensor flatten_rows(const at::Tensor& grad, int64_t dim) {
  return widen_tensor(grad.to_dense()).movedim(dim, 0).reshape({grad.size(dim), -1});
}

at::Tensor compute_row_magnitudes(const at::Tensor& rows) { return rows.abs().amax(1); }

// The relative difference allowed between two runs of one backward pass. Only kernels with a
// nondeterministic summation order differ. In half precision they accumulate in float32, and the
// difference occasionally changes the final rounding.
double get_rerun_tolerance(const Graph& graph) {
  if (graph.uses_dtype(at::kBFloat16)) {
    return 2.0 * std::numeric_limits<at::BFloat16>::epsilon();
  }
  if (graph.uses_dtype(at::kHalf)) {
    return 2.0 * std::numeric_limits<at::Half>::epsilon();
  }
  return 64 * (graph.uses_only_float64() ? std::numeric_limits<double>::epsilon()
                                         : std::numeric_limits<float>::epsilon());
}

}  // namespace

Probe::Probe(const Graph& graph, const BackwardPass& pass, std::vector<Edge> outputs,
             double max_norm)
    : pass_(pass.with_retained_graph()),
      outputs_(std::move(outputs)),
      example_count_(pass.losses.numel()),
      radix_(graph.uses_dtype(at::kHalf) ? kFloat16Radix : kRadix),
      max_norm_(max_norm),
      tolerance_(get_rerun_tolerance(graph)),
      underflow_threshold_(graph.uses_only_float64() ? 0x1p-969 : 0x1p-102),
      unweighted_grads_(compute_gradients(outputs_, {})) {
  for (size_t i = 0; i < outputs_.size(); ++i) {
    output_indices_.emplace(outputs_[i], i);
  }
  for (int64_t digit_value = 1; digit_value < example_count_; digit_value *= radix_) {
    const at::Tensor digits =
        at::arange(example_count_).div(digit_value, "floor").remainder(radix_);
    weighted_grads_.push_back(compute_gradients(outputs_, encode_digits(digits)));
  }
}

std::vector<at::Tensor> Probe::compute_gradients(const std::vector<Edge>& outputs,
                                                 const at::Tensor& loss_weights) const {
  std::vector<at::Tensor> grads(outputs.size());
  pass_.run_with_hooks(
      outputs, outputs,
      [&](size_t i, const at::Tensor& grad) {
        grads[i] = grad;
        return InputGrads();
      },
      loss_weights);
  for (size_t i = 0; i < grads.size(); ++i) {
    if (!grads[i].defined()) {
      grads[i] = outputs[i].function->input_metadata(outputs[i].input_nr).zeros_like();
    }
  }
  return grads;
}

const std::optional<ExampleAxis>& Probe::find_axis(const Edge& output, int64_t dim) const {
  static const std::optional<ExampleAxis> kUnknownAxis;
  const auto output_entry = output_indices_.find(output);
  if (!is_valid_ || output_entry == output_indices_.end()) {
    return kUnknownAxis;
  }
  const auto [entry, is_new] = axes_.try_emplace({output_entry->second, dim});
  if (is_new) {
    entry->second = match_rows(output_entry->second, dim);
  }
  return entry->second;
}

std::optional<ExampleAxis> Probe::match_rows(size_t output_index, int64_t dim) const {
  if (unweighted_grads_[output_index].is_complex()) {
    return std::nullopt;
  }
  const at::Tensor unweighted = flatten_rows(unweighted_grads_[output_index], dim);
  const auto [magnitudes, pivots] = unweighted.abs().max(1, /*keepdim=*/true);
  const at::Tensor magnitude = magnitudes.squeeze(1).to(at::kDouble);
  const double negligible = std::min(underflow_threshold_, kNegligible * max_norm_);
  // Each comparison is false for a NaN.
  at::Tensor is_matched = magnitude > underflow_threshold_;
  at::Tensor is_unassigned = magnitude <= negligible;
  at::Tensor example_indices = at::zeros_like(magnitude, at::kLong);
  for (int64_t digit_value = 1; const std::vector<at::Tensor>& grads : weighted_grads_) {
    const at::Tensor weighted = flatten_rows(grads[output_index], dim);
    const at::Tensor ratio = (weighted.gather(1, pivots) / unweighted.gather(1, pivots)).squeeze(1);
    const at::Tensor power = ratio.abs().log2().round().nan_to_num(0).clamp(0, (radix_ / 2) - 1);
    const at::Tensor digits = 2 * power.to(at::kLong) + (ratio < 0);
    const at::Tensor weights = encode_digits(digits).to(unweighted.scalar_type()).unsqueeze(1);
    is_matched &= compute_row_magnitudes(weighted / weights - unweighted) <= tolerance_ * magnitude;
    // Two examples' gradients can cancel in the unweighted pass.
    is_unassigned &=
        compute_row_magnitudes(weighted).to(at::kDouble) <= std::ldexp(negligible, radix_ / 2);
    example_indices += digits * digit_value;
    digit_value *= radix_;
  }
  is_matched &= (example_indices < example_count_) & magnitude.isfinite();
  if (!(is_matched | is_unassigned).all().item<bool>()) {
    return std::nullopt;
  }
  ExampleAxis axis = ExampleAxis::from_example_indices(
      dim, example_indices.masked_fill(is_unassigned, -1), example_count_);
  if (const at::Tensor rows = is_unassigned.nonzero().flatten(); rows.numel() > 0) {
    axis.unassigned_rows = rows;
  }
  return axis;
}

std::optional<size_t> Probe::find_first_shared(const std::vector<ProbeQuery>& queries) const {
  std::vector<Edge> outputs;
  outputs.reserve(queries.size());
  for (const ProbeQuery& query : queries) {
    outputs.push_back(query.output);
  }
  // Any two example indices differ in at least one bit.
  std::optional<size_t> first_index;
  for (int64_t bit = 1; bit < example_count_ && first_index != 0; bit *= 2) {
    const at::Tensor has_bit = at::arange(example_count_).bitwise_and(bit) != 0;
    const std::vector<at::Tensor> set_bit_grads = compute_gradients(outputs, has_bit);
    const std::vector<at::Tensor> clear_bit_grads = compute_gradients(outputs, ~has_bit);
    for (size_t i = 0; i < first_index.value_or(queries.size()); ++i) {
      const auto find_reached = [&, row_dim = queries[i].row_dim](const at::Tensor& grad) {
        const at::Tensor elements = grad.to_dense().isfinite() & (grad.to_dense() != 0);
        return row_dim ? elements.any(1 - *row_dim) : elements;
      };
      if ((find_reached(set_bit_grads[i]) & find_reached(clear_bit_grads[i])).any().item<bool>()) {
        first_index = i;
      }
    }
  }
  return first_index;
}

bool Probe::verify_mapping(const at::Tensor& clip_factors, double largest_norm) {
  if (tolerance_ * largest_norm <= kMaxHiddenContribution * max_norm_) {
    return true;
  }
  // Normalize, because only the ratios matter and small factors would underflow float16.
  const at::Tensor powers = (clip_factors / clip_factors.max()).nan_to_num(0).log2().floor().exp2();
  const std::vector<at::Tensor> grads = compute_gradients(outputs_, powers);
  is_valid_ = std::ranges::all_of(axes_, [&](const decltype(axes_)::value_type& entry) {
    const auto& [key, axis] = entry;
    if (!axis) {
      return true;
    }
    const at::Tensor unweighted = flatten_rows(unweighted_grads_[key.first], axis->dim);
    const at::Tensor example_indices =
        axis->get_example_indices(unweighted.size(0), unweighted.device());
    const at::Tensor expected =
        unweighted * powers.to(unweighted.options()).take(example_indices).unsqueeze(1);
    const at::Tensor error = (flatten_rows(grads[key.first], axis->dim) - expected).abs().max();
    return error.item<double>() <=
           (tolerance_ * expected.abs().max().item<double>()) + underflow_threshold_;
  });
  return is_valid_;
}

}  // namespace torchlot::clipping
