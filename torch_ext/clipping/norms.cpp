#include "torch_ext/clipping/norms.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

#include "torch_ext/backend.h"
#include "torch_ext/clipping/products.h"
#include "torch_ext/clipping/tiled_products.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

// Enough for the bounds of a transformer's typical examples, at the lengths that use Gram matrices.
constexpr double kBfloat16Margin = 1.0 / 32;

// On the CPU, values of this many bytes are read at once, while they are in cache.
constexpr size_t kMinBytesToFlush = size_t{256} << 10;

bool is_bfloat16(const ExampleGrads& products) {
  return products.stored_left().scalar_type() == at::kBFloat16;
}

GramBounds get_gram_bounds(const ExampleGrads& products) {
  const at::ScalarType type = products.stored_left().scalar_type();
  const int64_t left_width = products.stored_left().size(2);
  const int64_t right_width = products.get_right_width();
  // For the weighted sum's own rounding, which also grows with cancellation.
  const double sum_error = 4 * get_epsilon(type);
  // Each term of a dot product may underflow.
  const double min_normal =
      type == at::kDouble ? std::numeric_limits<double>::min() : std::numeric_limits<float>::min();
  const double left_error = get_gram_error(products.stored_left(), left_width);
  const double right_error = get_gram_error(products.stored_left(), right_width);
  const double scaling = is_bfloat16(products) ? kBfloat16Rounding * kBfloat16Rounding : 0;
  return {.norm_products = sum_error + (left_error * right_error),
          .underflow = static_cast<double>(left_width + right_width) * min_normal,
          .left = {.error = left_error, .rounding_bound = products.scales_left() ? scaling : 0},
          .right = {.error = right_error, .rounding_bound = products.scales_left() ? 0 : scaling}};
}

}  // namespace

double get_clip_margin(const Graph& graph, const at::Tensor& losses) {
  if (graph.uses_dtype(at::kBFloat16) && get_kernels(losses.device()).gpu != nullptr) {
    return kBfloat16Margin;
  }
  // It covers the longest sequence of roundings in a Gram matrix.
  return 40 * get_epsilon(graph.uses_only_float64() ? at::kDouble : at::kFloat);
}

NormAccumulator::NormAccumulator(const at::Tensor& losses)
    : example_count_(losses.numel()), options_(at::device(losses.device()).dtype(at::kDouble)) {}

void NormAccumulator::add(Terms terms) {
  const ExampleGrads& first = terms.front();
  if (first.form() == ExampleGrads::Form::kRecomputed) {
    add_exact(first.tiled_products().compute_partial_norms());
    return;
  }
  if (first.form() != ExampleGrads::Form::kOuterProducts) {
    add_exact(first.stored_right());
    return;
  }
  if (is_bfloat16(first)) {
    has_long_factors_ = has_long_factors_ || is_long_bfloat16_factor(first.stored_left());
    supports_float_scaling_ = supports_float_scaling_ &&
                              TiledProducts::supports_operand(first.stored_left(), 1) &&
                              TiledProducts::supports_operand(first.stored_right(), 1);
  }
  if (terms.size() == 1 && first.stored_left().size(1) == 1) {
    add_single_rows(first);
  } else {
    add_from_grams(first, terms.size() > 1 ? &terms[1] : nullptr);
  }
}

void NormAccumulator::finalize() {
  flush_exact();
  const Backend& kernels = get_kernels(options_.device());
  DeviceWorkspace workspace(options_.device());
  if (!single_rows_.empty()) {
    factor_norms_ = at::empty({std::ssize(single_rows_), example_count_}, options_);
    kernels.compute_factor_norms(workspace, {.examples = example_count_,
                                             .factors = single_rows_,
                                             .norms = factor_norms_.data_ptr<double>()});
  }
  for (const std::vector<FactorPair>& pairs : pending_pairs_) {
    if (!pairs.empty()) {
      kernels.gpu->add_fused_gram_norms(
          workspace, {.pairs = pairs, .examples = example_count_, .totals = get_totals()});
    }
  }
  pending_factors_.clear();
}

NormView NormAccumulator::get_view(double max_norm, double margin) const {
  const auto get_data = [](const at::Tensor& tensor) {
    return tensor.defined() ? tensor.const_data_ptr<double>() : nullptr;
  };
  return {.examples = example_count_,
          .exact_norms = get_data(exact_norms_),
          .parts = reinterpret_cast<const NormParts*>(get_data(totals_)),
          .factor_norms = get_data(factor_norms_),
          .pairs = std::ssize(single_rows_) / 2,
          .bfloat16_pairs = bfloat16_pairs_,
          .max_rows = max_rows_,
          // It takes a launch for each parameter, which only long factors are likely to need.
          .allows_float_scaling = has_long_factors_ && supports_float_scaling_,
          .max_norm = max_norm,
          .margin = margin};
}

NormParts* NormAccumulator::get_totals() {
  if (!totals_.defined()) {
    totals_ = at::zeros({example_count_, sizeof(NormParts) / sizeof(double)}, options_);
  }
  return static_cast<NormParts*>(totals_.data_ptr());
}

// These are the very values that will be summed, so their norm has negligible error.
void NormAccumulator::add_exact(const at::Tensor& values) {
  pending_values_.push_back(values);
  if (values.is_cpu() && values.nbytes() >= kMinBytesToFlush) {
    flush_exact();
  }
}

void NormAccumulator::flush_exact() {
  if (!pending_values_.empty()) {
    const at::Tensor norms = compute_row_norms(std::exchange(pending_values_, {}));
    exact_norms_ = exact_norms_.defined() ? exact_norms_.hypot_(norms) : norms;
  }
}

void NormAccumulator::add_single_rows(const ExampleGrads& products) {
  const at::Tensor& left = products.stored_left();
  const at::Tensor& right = products.stored_right();
  single_rows_.insert(is_bfloat16(products) ? single_rows_.begin() : single_rows_.end(),
                      {describe_factor(left), describe_factor(right)});
  pending_factors_.insert(pending_factors_.end(), {left, right});
  bfloat16_pairs_ += is_bfloat16(products) ? 1 : 0;
}

void NormAccumulator::add_from_grams(const ExampleGrads& products,
                                     const ExampleGrads* sparse_rows) {
  const at::Tensor& left = products.stored_left();
  const at::Tensor& right = products.stored_right();
  GramBounds bounds = get_gram_bounds(products);
  int64_t rows = left.size(1);
  if (sparse_rows != nullptr) {
    // The two terms are scaled and rounded separately, and can cancel. (a + b)^2 <= 2a^2 + 2b^2.
    bounds.norm_products *= 2;
    add_cross_terms(products, *sparse_rows, bounds.norm_products);
    rows += sparse_rows->stored_left().size(1);
  }
  max_rows_ = std::max(max_rows_, rows);
  if (has_fused_gram(left)) {
    pending_pairs_[is_bfloat16(products) ? 1 : 0].push_back(
        {.left = describe_factor(left), .right = describe_factor(right), .bounds = bounds});
    pending_factors_.insert(pending_factors_.end(), {left, right});
    return;
  }
  const at::Tensor left_gram = compute_gram(left);
  const at::Tensor right_gram = products.compute_right_gram();
  run_kernel(left.device(), &Backend::add_gram_norms,
             GramNorms{.is_double = left_gram.scalar_type() == at::kDouble,
                       .left = left_gram.const_data_ptr(),
                       .right = right_gram.const_data_ptr(),
                       .examples = example_count_,
                       .rows = left.size(1),
                       .bounds = bounds,
                       .totals = get_totals()});
}

// Also adds the sparse rows' own norm. A sparse row is an outer product whose left factor is
// one-hot, so its dot products are gathers.
void NormAccumulator::add_cross_terms(const ExampleGrads& products, const ExampleGrads& sparse_rows,
                                      double error_coefficient) {
  const at::Tensor& left = products.stored_left();
  const at::Tensor values = sparse_rows.stored_right().to(at::kDouble);
  const at::Tensor gathered =
      left.gather(2, sparse_rows.stored_left().unsqueeze(1).expand({-1, left.size(1), -1}));
  const at::Tensor cross = at::bmm(products.stored_right().to(at::kDouble), values.mT());
  const at::Tensor row_norms = at::linalg_vector_norm(values, 2, 2);
  get_totals();
  const auto get_part = [&](size_t offset) {
    return totals_.select(1, static_cast<int64_t>(offset / sizeof(double)));
  };
  get_part(offsetof(NormParts, squares))
      .add_(cross.mul_(gathered).sum({1, 2}), 2)
      .add_(row_norms.square().sum(1));
  const at::Tensor norm_sum = row_norms.sum(1);
  get_part(offsetof(NormParts, error)).addcmul_(norm_sum, norm_sum, error_coefficient);
}

}  // namespace torchlot::clipping
