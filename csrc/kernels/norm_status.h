// Classifies an example's estimated norm by its error bound, on every backend.
#pragma once

#include <algorithm>
#include <cmath>

#include "csrc/kernels/gram_math.h"

namespace torchlot {

inline constexpr double kBfloat16Rounding = 0x1p-8;

enum class NormStatus : uint8_t {
  kReliable,
  // Rounding its scaled factors to bfloat16 could exceed the margin, so the clip factor is applied
  // in float32, after the product.
  kNeedsFloatScaling,
  // Its rows cancel, approach the limits of float32 or are not finite. It is excluded from products
  // over the batch, and computed in float64.
  kNeedsFallback,
};

struct NormEstimate {
  double norm;  // infinite if the arithmetic overflowed
  NormStatus status;
};

// What the backward pass has accumulated for each example, over all the parameters.
struct NormView {
  // Above this, a factor's squares approach float32's limit, and it magnifies the other factor's
  // underflow.
  static constexpr double kMaxFactorNorm = 1e18;

  int64_t examples;
  const double* exact_norms;  // of the very values that are summed; null if there are none
  const NormParts* parts;     // from Gram matrices; null if there are none
  // [pairs, 2, examples]. The norm of one outer product is the product of its factors' norms.
  const double* factor_norms;
  int64_t pairs;
  int64_t bfloat16_pairs;  // these come first
  int64_t max_rows;
  bool allows_float_scaling;
  double max_norm;
  double margin;  // the fraction of the clip norm that `max_norm` leaves for errors

  [[nodiscard]] TORCHLOT_HOST_DEVICE double get_exact_norm(int64_t example) const {
    return exact_norms != nullptr ? exact_norms[example] : 0;
  }

  [[nodiscard]] TORCHLOT_HOST_DEVICE NormParts sum_parts(int64_t example) const {
    NormParts sum{.squares = get_exact_norm(example) * get_exact_norm(example)};
    if (parts != nullptr) {
      sum = NormParts::combine(sum, parts[example]);
    }
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const double left = factor_norms[(2 * pair * examples) + example];
      const double right = factor_norms[(((2 * pair) + 1) * examples) + example];
      const double norm = left * right;
      const double rounding = pair < bfloat16_pairs ? kBfloat16Rounding : 0;
      sum.squares += norm * norm;
      sum.error += std::max(left, right) > kMaxFactorNorm ? INFINITY : 0;
      sum.rounding_bound += rounding * rounding * norm * norm;
    }
    return sum;
  }

  [[nodiscard]] TORCHLOT_HOST_DEVICE bool is_within_tolerance(const NormParts& sum,
                                                              double rounding_bound) const {
    const auto is_within = [&](double bound, double tolerance) {
      return (bound * bound) - sum.squares <=
             tolerance * std::max(sum.squares, max_norm * max_norm);
    };
    // `error` assumes that all rounding errors of a sum have the same sign, so it grows with the
    // row count even for uncorrelated rows. Real inputs can reach `rounding_bound`, so that gets no
    // such allowance.
    const double bound = std::sqrt(sum.squares + sum.error) + rounding_bound;
    return bound < kMaxFactorNorm * max_norm &&
           is_within(bound, (2 * margin) + (2e-5 * static_cast<double>(max_rows))) &&
           is_within(std::sqrt(std::max(sum.squares, 0.0)) + rounding_bound, 2 * margin);
  }

  [[nodiscard]] TORCHLOT_HOST_DEVICE NormEstimate classify_norm(int64_t example) const {
    using enum NormStatus;
    const NormParts sum = sum_parts(example);
    const double norm =
        std::isfinite(sum.squares + sum.error) ? std::sqrt(std::max(sum.squares, 0.0)) : INFINITY;
    if (is_within_tolerance(sum, std::sqrt(sum.rounding_bound))) {
      return {.norm = norm, .status = kReliable};
    }
    const bool is_rounding_only = allows_float_scaling && is_within_tolerance(sum, 0);
    return {.norm = norm, .status = is_rounding_only ? kNeedsFloatScaling : kNeedsFallback};
  }
};

}  // namespace torchlot
