// The gradient of each reduction, which every backend shares. It has two stages:
// `compute_coefficients` once per segment and column, and `compute_element_grad` once per element.
#pragma once

#include "csrc/kernels/segments.h"

namespace torchlot {

template <typename Real>
struct GradCoefficients {
  Real weight;
  Real reference;
};

constexpr bool reads_data(Reduction reduction) {
  return reduction != Reduction::kSum && reduction != Reduction::kMean;
}

constexpr bool reads_extra(Reduction reduction) {
  return reduction == Reduction::kMin || reduction == Reduction::kMax ||
         reduction == Reduction::kProd;
}

template <Reduction reduction, typename Real>
TORCHLOT_HOST_DEVICE GradCoefficients<Real> compute_coefficients(Real grad, Real result, Real extra,
                                                                 Real row_count) {
  if constexpr (reduction == Reduction::kMean) {
    return {.weight = grad / row_count, .reference = 0};
  } else if constexpr (reduction == Reduction::kMax) {
    // Ties share the gradient. A NaN equals no row, and makes every row's gradient NaN, as in amax.
    return {.weight = std::isnan(result) ? result : grad / extra, .reference = result};
  } else if constexpr (reduction == Reduction::kProd) {
    return {.weight = grad * result, .reference = grad * extra};
  } else {
    return {.weight = grad, .reference = result};
  }
}

template <Reduction reduction, typename Real>
TORCHLOT_HOST_DEVICE Real compute_element_grad(GradCoefficients<Real> coefficients, Real x) {
  if constexpr (reduction == Reduction::kMax) {
    return coefficients.weight * (x == coefficients.reference ? Real{1} : Real{0});
  } else if constexpr (reduction == Reduction::kProd) {
    return x == 0 ? coefficients.reference : coefficients.weight / x;
  } else if constexpr (reduction == Reduction::kNorm) {
    return coefficients.reference == 0 ? 0 : coefficients.weight * (x / coefficients.reference);
  } else if constexpr (reduction == Reduction::kLogSumExp) {
    return coefficients.weight * compute_exp(x - coefficients.reference);
  } else {
    return coefficients.weight;
  }
}

// Calls `body(reduction, Real{})`, where `reduction()` is a constant. The minimum's gradient has
// the same form as the maximum's.
template <typename Body>
void visit_gradient(const SegmentGradArgs& args, const Body& body) {
  const auto visit_as = [&]<Reduction reduction> {
    const std::integral_constant<Reduction, reduction> constant;
    const bool is_double = args.data_grad.type == c10::ScalarType::Double ||
                           args.result_grad.type == c10::ScalarType::Double;
    is_double ? body(constant, double{}) : body(constant, float{});
  };
  using enum Reduction;
  switch (args.reduction) {
    case kSum:
      return visit_as.template operator()<kSum>();
    case kMean:
      return visit_as.template operator()<kMean>();
    case kProd:
      return visit_as.template operator()<kProd>();
    case kNorm:
      return visit_as.template operator()<kNorm>();
    case kLogSumExp:
      return visit_as.template operator()<kLogSumExp>();
    default:
      return visit_as.template operator()<kMax>();
  }
}

}  // namespace torchlot
