// Transforms random words to exponential, geometric and Gaussian variates.
//
// Everything here is free of branches and library calls, so loops over it vectorise, and it uses
// only correctly rounded operations, so every backend gives the same bits.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <type_traits>

#include "csrc/elementary.h"

namespace torchlot {
namespace detail {

// Taylor coefficients in x^2: of cos(x) when `power` is 0, and of sin(x) / x when it is 1.
template <typename Real>
constexpr auto make_trigonometric_series(int power) {
  std::array<Real, sizeof(Real) == 4 ? 5 : 9> series{};
  double term = 1;
  for (Real& coefficient : series) {
    coefficient = static_cast<Real>(term);
    term /= -(power + 1) * (power + 2);
    power += 2;
  }
  return series;
}

// The midpoint of one of 2^64 equal subintervals of (0, 1), rounded to `Real`.
template <typename Real>
TORCHLOT_HOST_DEVICE Real to_unit_interval(uint32_t high, uint32_t low) {
  const Real fraction = (static_cast<Real>(low) + Real{0.5}) * Real{0x1p-32};
  return (static_cast<Real>(high) + fraction) * Real{0x1p-32};
}

// `x`, negated if the lowest bit of `flags` is set.
template <typename Real>
TORCHLOT_HOST_DEVICE Real negate_if(uint32_t flags, Real x) {
  using Bits = std::make_unsigned_t<SameWidthInt<Real>>;
  return std::bit_cast<Real>(std::bit_cast<Bits>(x) ^ (Bits{flags} << ((8 * sizeof(Real)) - 1)));
}

}  // namespace detail

// -log(u), where u takes 64 random bits. Floats are dense near zero, so the tail keeps them all.
template <typename Real>
TORCHLOT_HOST_DEVICE Real sample_exponential(uint32_t high, uint32_t low) {
  return -compute_log(detail::to_unit_interval<Real>(high, low));
}

template <typename Real>
struct GaussianPair {
  Real first;
  Real second;
};

// The point at `radius` in a uniform direction. With a radius of sqrt(2 * exponential), these are
// two independent standard normals: the Box-Muller transform.
template <typename Real>
TORCHLOT_HOST_DEVICE GaussianPair<Real> sample_direction(Real radius, uint32_t angle_high,
                                                         uint32_t angle_low) {
  // Three bits choose the octant, and the rest an angle within it.
  const Real angle =
      detail::to_unit_interval<Real>(angle_high >> 3, angle_low) * (2 * std::numbers::pi_v<Real>);
  constexpr auto kCosine = detail::make_trigonometric_series<Real>(0);
  constexpr auto kSine = detail::make_trigonometric_series<Real>(1);
  const Real cosine = evaluate_polynomial(kCosine, angle * angle) * radius;
  const Real sine = evaluate_polynomial(kSine, angle * angle) * angle * radius;
  const bool swap = (angle_high & 1U) != 0;
  return {.first = detail::negate_if(angle_high >> 1, swap ? sine : cosine),
          .second = detail::negate_if(angle_high >> 2, swap ? cosine : sine)};
}

// The number of failures before the first success, in trials that each succeed at a given rate.
//
// A double cannot represent every integer near 10^17, so at tiny rates rounding would make some
// gaps impossible. The gap's low bits, which are uniform to within 2^-26, are then sampled
// separately.
class Geometric {
 public:
  explicit Geometric(double rate) {
    const double mean_gap = -1 / std::log1p(-rate);
    uniform_bits_ = std::clamp(std::ilogb(std::max(mean_gap, 1.0)) - 26, 0, kMaxGapBits);
    scale_ = std::ldexp(mean_gap, -uniform_bits_);
    limit_ = std::ldexp(1.0, kMaxGapBits - uniform_bits_);
  }

  TORCHLOT_HOST_DEVICE int64_t operator()(uint32_t high, uint32_t low,
                                          uint64_t uniform_word) const {
    const double coarse = sample_exponential<double>(high, low) * scale_;
    const auto high_bits = static_cast<int64_t>(coarse < limit_ ? coarse : limit_);
    return (high_bits << uniform_bits_) |
           static_cast<int64_t>(uniform_word & ((uint64_t{1} << uniform_bits_) - 1));
  }

  // Gaps of 2^kMaxGapBits or more are not exact, but are never less than that.
  static constexpr int kMaxGapBits = 62;

 private:
  int uniform_bits_;
  double scale_;
  double limit_;
};

}  // namespace torchlot
