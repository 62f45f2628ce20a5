#include "csrc/random/transforms.h"

#include <cmath>
#include <numbers>

#include "csrc/random/chacha.h"
#include "tests/cpp/catch.h"

namespace torchlot {
namespace {

long double compute_reference_exponential(uint32_t high, uint32_t low) {
  return -std::log((high + ((low + 0.5L) * 0x1p-32L)) * 0x1p-32L);
}

template <typename Real>
void compare_with_cmath() {
  constexpr long double kTolerance = 4 * std::numeric_limits<Real>::epsilon();
  for (uint64_t counter = 0; counter < 2000; ++counter) {
    const Block words = chacha_block({}, 0, counter);
    const uint32_t high = words[0] >> (counter % 32);  // extends the samples into the far tail
    const long double expected = compute_reference_exponential(high, words[1]);
    const Real actual = sample_exponential<Real>(high, words[1]);
    REQUIRE(std::abs(actual - expected) <= kTolerance * (1 + expected));

    const auto [first, second] =
        sample_direction<Real>(std::sqrt(2 * actual), words[2] & ~7U, words[3]);
    const long double angle =
        ((words[2] >> 3) + (words[3] * 0x1p-32L)) * 0x1p-31L * std::numbers::pi_v<long double>;
    const long double radius = std::sqrt(2.0L * actual);
    REQUIRE(std::abs(first - (radius * std::cos(angle))) <= kTolerance * radius);
    REQUIRE(std::abs(second - (radius * std::sin(angle))) <= kTolerance * radius);
  }
}

TEST_CASE("the series match <cmath> within rounding error") {
  compare_with_cmath<float>();
  compare_with_cmath<double>();
}

TEST_CASE("the exponential's tail uses all 64 bits") {
  // 24 bits would end at 17, and 32 at 23.
  CHECK(sample_exponential<float>(0, 0) > 45);
  CHECK(sample_exponential<float>(0, 1) < sample_exponential<float>(0, 0));
  CHECK(sample_exponential<float>(~0U, ~0U) == 0);
}

TEST_CASE("geometric gaps are correct at extreme rates") {
  CHECK(Geometric(1.0)(0, 0, ~uint64_t{0}) == 0);
  CHECK(Geometric(1e-300)(1U << 31, 0, 0) >= int64_t{1} << 62);
  // At this rate the spacing of doubles exceeds 1, but odd gaps must still occur.
  CHECK(Geometric(1e-18)(1U << 31, 0, 1) % 2 == 1);
  CHECK(std::abs((Geometric(1e-18)(1U << 31, 0, 0) / 1e18) - std::numbers::ln2) < 1e-7);
}

}  // namespace
}  // namespace torchlot
