// Logarithm and exponential for the kernels of every backend.
//
// They have no branches or library calls, so loops over them vectorize. Each Taylor series is
// truncated where the next term falls below the type's precision.
#pragma once

#include <c10/macros/Macros.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>

// For math that the CPU and CUDA kernels share.
#define TORCHLOT_HOST_DEVICE C10_HOST_DEVICE C10_ALWAYS_INLINE

namespace torchlot {

using std::size_t;

// The signed integer type with the size of `T`.
template <typename T>
using SameWidthInt = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

template <typename Real>
inline constexpr int kFractionBits = std::numeric_limits<Real>::digits - 1;

template <typename Real, size_t term_count, size_t term = 0>
TORCHLOT_HOST_DEVICE Real evaluate_polynomial(const std::array<Real, term_count>& coefficients,
                                              Real x) {
  if constexpr (term + 1 == term_count) {
    return coefficients[term];
  } else {
    return (evaluate_polynomial<Real, term_count, term + 1>(coefficients, x) * x) +
           coefficients[term];
  }
}

// 1, 1/3, 1/5, ...: atanh(s) / s in powers of s^2.
template <typename Real>
constexpr auto make_atanh_series() {
  std::array<Real, sizeof(Real) == 4 ? 5 : 10> coefficients{};
  for (size_t k = 0; k < coefficients.size(); ++k) {
    coefficients[k] = Real{1} / static_cast<Real>((2 * k) + 1);
  }
  return coefficients;
}

template <typename Real>
constexpr auto make_exp_series() {
  std::array<Real, sizeof(Real) == 4 ? 8 : 14> coefficients{};
  double term = 1;
  for (size_t k = 0; k < coefficients.size(); term /= static_cast<double>(++k)) {
    coefficients[k] = static_cast<Real>(term);
  }
  return coefficients;
}

// For x that is positive, finite and not subnormal.
template <typename Real>
TORCHLOT_HOST_DEVICE Real compute_log(Real x) {
  using Bits = SameWidthInt<Real>;
  constexpr Bits kSqrtTwoBits = std::bit_cast<Bits>(Real{std::numbers::sqrt2_v<Real>});
  constexpr auto kCoefficients = make_atanh_series<Real>();

  // x = mantissa / 2^shift, with the mantissa within a factor of sqrt(2) of 1.
  const Bits bits = std::bit_cast<Bits>(x);
  const Bits shift = (kSqrtTwoBits - bits) >> kFractionBits<Real>;
  const Real mantissa = std::bit_cast<Real>(bits + (shift << kFractionBits<Real>));
  const Real s = (mantissa - 1) / (mantissa + 1);
  const auto real_shift = static_cast<Real>(static_cast<int32_t>(shift));
  return (2 * s * evaluate_polynomial(kCoefficients, s * s)) -
         (real_shift * Real{std::numbers::ln2_v<Real>});
}

// e^x for x up to 80. Results below the normal range are 0, and NaN stays NaN.
template <typename Real>
TORCHLOT_HOST_DEVICE Real compute_exp(Real x) {
  using Bits = SameWidthInt<Real>;
  constexpr auto kCoefficients = make_exp_series<Real>();
  constexpr Real kMinArgument = sizeof(Real) == 4 ? -87 : -708;
  // Adding this rounds to an integer, and leaves it in the low bits with the exponent bias added.
  constexpr Real kRoundingBias = (Real{1.5} * static_cast<Real>(Bits{1} << kFractionBits<Real>)) +
                                 (std::numeric_limits<Real>::max_exponent - 1);
  // ln 2 = kLn2High + kLn2Low. kLn2High has few bits, so its product with an integer is exact.
  constexpr Real kLn2High = Real{355} / 512;
  constexpr auto kLn2Low = static_cast<Real>(-2.12194440054690583e-4);

  const Real shifted = (x * Real{std::numbers::log2e_v<Real>}) + kRoundingBias;
  const Real power_of_two = shifted - kRoundingBias;
  const Real reduced = (x - (power_of_two * kLn2High)) - (power_of_two * kLn2Low);
  const Real scale = std::bit_cast<Real>(std::bit_cast<Bits>(shifted) << kFractionBits<Real>);
  const Real result = evaluate_polynomial(kCoefficients, reduced) * scale;
  return x < kMinArgument ? 0 : result;
}

}  // namespace torchlot
