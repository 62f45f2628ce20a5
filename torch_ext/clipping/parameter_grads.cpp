#include "torch_ext/clipping/parameter_grads.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "torch_ext/clipping/sparse_rows.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

// Uses of one form become one with more rows, which brings their cross terms into its norm.
std::vector<ExampleGrads> concatenate_uses(const std::vector<ExampleGrads>& uses) {
  using enum ExampleGrads::Form;
  std::vector<ExampleGrads> terms;
  for (const ExampleGrads::Form form : {kOuterProducts, kSparseRows}) {
    std::vector<at::Tensor> lefts;
    std::vector<at::Tensor> rights;
    for (const ExampleGrads& use : uses) {
      if (use.form() == form) {
        lefts.push_back(use.stored_left());
        rights.push_back(use.stored_right());
      }
    }
    if (!lefts.empty()) {
      const at::Tensor left = lefts.size() == 1 ? lefts.front() : at::cat(lefts, 1);
      const at::Tensor right = rights.size() == 1 ? rights.front() : at::cat(rights, 1);
      const at::IntArrayRef shape = uses.front().shape();
      terms.push_back(form == kSparseRows
                          ? coalesce_rows(left, right, shape)
                          : ExampleGrads::outer_products(left, right, shape).densify_if_smaller());
    }
  }
  return terms;
}

bool can_stay_factored(const std::vector<ExampleGrads>& terms) {
  return std::ranges::all_of(terms, [&](const ExampleGrads& term) {
    const at::Tensor& first = terms.front().stored_right();
    return term.form() != ExampleGrads::Form::kDense &&
           term.stored_right().size(2) == first.size(2) &&
           widen_type(term.stored_right().scalar_type()) == widen_type(first.scalar_type());
  });
}

at::Tensor sum_as_dense(const std::vector<ExampleGrads>& terms) {
  at::Tensor sum;
  for (const ExampleGrads& term : terms) {
    // Not in place: a term's values can be another parameter's too.
    sum = sum.defined() ? sum + term.to_dense() : term.to_dense();
  }
  return sum;
}

std::vector<ExampleGrads> merge_uses(std::vector<ExampleGrads> uses) {
  std::ranges::transform(uses, uses.begin(), &ExampleGrads::materialize);
  if (!can_stay_factored(uses)) {
    return uses.size() == 1 ? uses : std::vector{ExampleGrads::dense(sum_as_dense(uses))};
  }
  std::vector<ExampleGrads> terms = concatenate_uses(uses);
  if (terms.size() > 1 && terms.front().form() == ExampleGrads::Form::kDense) {
    terms.back().add_sparse_rows_to(terms.front().stored_right());
    terms.pop_back();
  }
  return terms;
}

}  // namespace

size_t ParameterGrads::add(ExampleGrads use) {
  TORCH_INTERNAL_ASSERT(!is_finalized_, "a gradient arrived after its norm was computed");
  terms_.push_back(std::move(use));
  return terms_.size();
}

void ParameterGrads::finalize_norm(NormAccumulator& norms) {
  if (std::exchange(is_finalized_, true) || terms_.empty()) {
    return;
  }
  if (terms_.size() > 1 ||
      (terms_.front().unfolding() == nullptr && !has_form(ExampleGrads::Form::kRecomputed))) {
    terms_ = merge_uses(std::move(terms_));
  }
  norms.add(terms_);
}

}  // namespace torchlot::clipping
