#include "torch_ext/clipping/weighted_sums.h"

#include <ATen/ATen.h>

#include "torch_ext/backend.h"
#include "torch_ext/clipping/products.h"
#include "torch_ext/clipping/sparse_rows.h"
#include "torch_ext/clipping/tiled_products.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

using GradsForm = ExampleGrads::Form;

// On a GPU, a group of parameters shares every launch but its matrix products. These limit the
// memory of its scaled factors, and the delay before its first sum can be sent to other ranks.
constexpr int64_t kMaxGroupBytes = int64_t{128} << 20;
constexpr int64_t kMaxGroupTerms = 32;

bool is_factored(const ExampleGrads& term) {
  return term.form() == GradsForm::kOuterProducts || term.form() == GradsForm::kSparseRows;
}

bool scales_left_factor(const ExampleGrads& term) {
  return term.form() == GradsForm::kOuterProducts && term.scales_left();
}

const at::Tensor& get_factor_to_scale(const ExampleGrads& term) {
  return scales_left_factor(term) ? term.stored_left() : term.stored_right();
}

// Returns the number of leading `parameters` that make one group.
size_t count_group_parameters(std::span<const ParameterGrads> parameters) {
  int64_t bytes = 0;
  int64_t term_count = 0;
  for (size_t i = 0; i < parameters.size(); ++i) {
    for (const ExampleGrads& term : parameters[i].terms()) {
      if (is_factored(term)) {
        bytes += static_cast<int64_t>(get_factor_to_scale(term).nbytes());
        ++term_count;
        // The CPU multiplies a scaled factor while it is in cache.
        if (get_kernels(term.stored_right().device()).gpu == nullptr || bytes >= kMaxGroupBytes ||
            term_count >= kMaxGroupTerms) {
          return i + 1;
        }
      }
    }
  }
  return parameters.size();
}

// The examples that are missing from a row are added by another route.
ClipFactorRow select_clip_factor_row(Terms terms, const ExampleGrads& term) {
  if (terms.front().form() != GradsForm::kOuterProducts) {
    return kAllExamples;
  }
  return term.stored_right().scalar_type() == at::kBFloat16 ? kReliableExamples : kBatchedExamples;
}

// Returns a scaled factor for each factored term, in order.
std::vector<at::Tensor> scale_factors(std::span<const ParameterGrads> parameters,
                                      const ClipFactors& clip_factors) {
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> outputs;
  std::vector<ScaledFactor> arrays;
  for (const ParameterGrads& parameter : parameters) {
    for (const ExampleGrads& term : parameter.terms()) {
      if (!is_factored(term)) {
        continue;
      }
      // A convolution's output gradient stays channels-first.
      const bool is_transposed = term.unfolding() != nullptr;
      const at::Tensor& factor = get_factor_to_scale(term);
      const at::Tensor& input =
          inputs.emplace_back(make_rows_contiguous(is_transposed ? factor.mT() : factor));
      const at::Tensor output = at::empty(input.sizes(), input.options());
      arrays.push_back(
          {.input = describe_factor(input),
           .factors = clip_factors.get_data(select_clip_factor_row(parameter.terms(), term)),
           .output = output.data_ptr()});
      outputs.push_back(is_transposed ? output.mT() : output);
    }
  }
  if (!arrays.empty()) {
    run_kernel(inputs.front().device(), &Backend::scale_examples,
               ScaleExamplesArgs{.examples = inputs.front().size(0), .arrays = arrays});
  }
  return outputs;
}

void add_outer_products(at::Tensor& sum, const ExampleGrads& term, const at::Tensor& scaled,
                        const at::Tensor& unscaled) {
  if (const Unfolding* unfolding = term.unfolding()) {
    accumulate(sum, unfolding->compute_weight_grad(scaled, unscaled));
    return;
  }
  add_product(sum, term.shape(), (term.scales_left() ? scaled : unscaled).flatten(0, 1),
              (term.scales_left() ? unscaled : scaled).flatten(0, 1));
}

void add_sparse_rows(at::Tensor& sum, const ExampleGrads& term, const at::Tensor& scaled) {
  const bool is_in_place = is_contiguous_of_type(sum, scaled.scalar_type());
  const at::Tensor target =
      is_in_place ? sum : allocate_uninitialized(term.shape(), scaled.options()).zero_();
  add_to_rows(target.view({-1, scaled.size(2)}), term.left().flatten(), scaled.flatten(0, 1));
  if (!is_in_place) {
    accumulate(sum, target);
  }
}

void add_group_sums(std::span<const ParameterGrads> parameters, const ClipFactors& clip_factors,
                    std::span<at::Tensor> sums) {
  std::vector<at::Tensor> scaled_factors = scale_factors(parameters, clip_factors);
  std::vector<at::Tensor> unscaled_factors;
  for (const ParameterGrads& parameter : parameters) {
    if (parameter.has_form(GradsForm::kOuterProducts)) {
      const ExampleGrads& term = parameter.terms().front();
      unscaled_factors.push_back(term.scales_left() ? term.stored_right() : term.stored_left());
    }
  }
  clip_factors.run_with_finite_factors(std::move(unscaled_factors), [&](at::TensorList finite) {
    auto scaled = scaled_factors.begin();
    const auto* unscaled = finite.begin();
    for (size_t i = 0; i < parameters.size(); ++i) {
      for (const ExampleGrads& term : parameters[i].terms()) {
        if (term.form() == GradsForm::kRecomputed) {
          term.tiled_products().add_weighted_sum(sums[i], clip_factors.get_data(kAllExamples));
        } else if (term.form() == GradsForm::kSparseRows) {
          add_sparse_rows(sums[i], term, std::exchange(*scaled++, {}));
        } else {
          add_outer_products(sums[i], term, std::exchange(*scaled++, {}), *unscaled++);
          if (clip_factors.allows_float_scaling() &&
              term.stored_right().scalar_type() == at::kBFloat16) {
            TiledProducts(term.stored_left(), term.stored_right(), term.shape())
                .add_weighted_sum(sums[i], clip_factors.get_data(kFloatScalingExamples));
          }
        }
      }
    }
  });
  clip_factors.add_fallback_grads(parameters, sums);
}

// One call serves all the parameters. The values are exact, so no example needs the fallback.
void add_dense_sums(std::span<ParameterGrads> parameters, const ClipFactors& clip_factors,
                    std::span<at::Tensor> sums) {
  std::vector<at::Tensor> values;
  std::vector<size_t> indices;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (parameters[i].has_form(GradsForm::kDense)) {
      values.push_back(std::exchange(parameters[i], {}).terms().front().stored_right());
      indices.push_back(i);
    }
  }
  if (!values.empty()) {
    const std::vector<at::Tensor> addends =
        compute_weighted_row_sums(values, clip_factors.get_factors(kAllExamples));
    for (size_t i = 0; i < indices.size(); ++i) {
      accumulate(sums[indices[i]], addends[i]);
    }
  }
}

}  // namespace

void add_weighted_sums(std::span<ParameterGrads> parameters, const ClipFactors& clip_factors,
                       std::span<at::Tensor> sums, const std::function<void(size_t)>& on_sum) {
  add_dense_sums(parameters, clip_factors, sums);
  for (size_t begin = 0; begin < parameters.size();) {
    const size_t count = count_group_parameters(parameters.subspan(begin));
    add_group_sums(parameters.subspan(begin, count), clip_factors, sums.subspan(begin, count));
    for (const size_t end = begin + count; begin < end; ++begin) {
      // Its activations are freed before the next group's sums are allocated.
      parameters[begin] = {};
      on_sum(begin);
    }
  }
}

}  // namespace torchlot::clipping
