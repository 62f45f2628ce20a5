#include <bit>
#include <cmath>
#include <numbers>
#include <vector>

#include "csrc/kernels/cpu/kernels.h"
#include "csrc/kernels/cpu/random_simd.h"
#include "tests/cpp/catch.h"
#include "tests/cpp/kernels/heap_workspace.h"

namespace torchlot::cpu {
namespace {

// Element `index` of a stream of noise added to `x`, from scalar blocks and always in double.
template <typename Real>
Real compute_refined_value(Real x, const Key& key, uint64_t nonce, uint64_t index,
                           const NoiseConstants& constants) {
  const uint64_t tile_offset = index % kGaussiansPerTile<Real>;
  const uint64_t counter =
      (index / kGaussiansPerTile<Real> * kTileBlocks) + (tile_offset % kTileBlocks);
  const auto pair = refine_noisy_pair(x, x, static_cast<int>(tile_offset / (2 * kTileBlocks)), key,
                                      nonce, counter, constants);
  return tile_offset / kTileBlocks % 2 == 0 ? pair.first : pair.second;
}

template <typename Real>
void check_threaded_noise(double stddev) {
  const Key key{1, 2, 3, 4, 5, 6, 7, 8};
  // From far below the grid spacing to far above the value whose ulp is that spacing.
  const auto get_input = [&](size_t i) {
    return static_cast<Real>(std::ldexp(stddev * std::sin(i), static_cast<int>(i % 64) - 40));
  };
  std::vector<std::vector<Real>> arrays{std::vector<Real>(150'001), {}, std::vector<Real>(161)};
  std::vector<NoiseTarget> targets;
  targets.reserve(arrays.size());
  for (auto& array : arrays) {
    for (size_t i = 0; i < array.size(); ++i) {
      array[i] = get_input(i);
    }
    targets.push_back({.data = array.data(), .count = std::ssize(array)});
  }
  HeapWorkspace workspace;
  add_noise(workspace, {.key = key, .targets = targets, .stddev = stddev, .scale = 0.3});
  const NoiseConstants constants(stddev, 0.3);
  int mismatch_count = 0;
  for (size_t nonce = 0; nonce < arrays.size(); ++nonce) {
    for (size_t i = 0; i < arrays[nonce].size(); ++i) {
      const Real expected = compute_refined_value(get_input(i), key, nonce, i, constants);
      mismatch_count += std::bit_cast<SameWidthInt<Real>>(arrays[nonce][i]) !=
                        std::bit_cast<SameWidthInt<Real>>(expected);
    }
  }
  CHECK(mismatch_count == 0);
}

TEST_CASE("vector noise equals scalar noise in double bit for bit") {
  for (const double stddev : {1.0, 1.999, 1e-30, 1e-27, 1e30, 1e31}) {
    check_threaded_noise<float>(stddev);
  }
  check_threaded_noise<double>(1.7);
}

TEST_CASE("a float sample is well within the error bound that triggers refinement") {
  double max_error_ratio = 0;
  for (uint64_t counter = 0; counter < 200'000; ++counter) {
    const Block words = chacha_block({}, 0, counter);
    // Radii from the far tail down to nearly zero.
    const uint32_t shifted = (words[0] >> (counter % 32)) | 1U;
    const uint32_t high = counter % 64 < 32 ? shifted : ~shifted | 1U;
    const float radius = std::sqrt(2 * sample_exponential<float>(high, words[1]));
    const auto actual = sample_direction(radius, words[2], 1U << 31);
    const auto expected = sample_direction(
        std::sqrt(2 * sample_exponential<double>(high, words[1])), words[2], words[3]);
    const double error = std::max(std::abs(actual.first - expected.first),
                                  std::abs(actual.second - expected.second));
    max_error_ratio = std::max(
        max_error_ratio, error * radius / ((kRadiusError * radius * radius) + kInverseRadiusError));
  }
  // The rest of the bound covers three more roundings, each of at most 2^-24 * radius.
  CHECK(max_error_ratio < 0.6);
}

TEST_CASE("the far tail takes 32 more bits from the extension block") {
  const NoiseConstants constants(1, 1);
  const Block zeros{};
  // The smallest radius whose high word is 0.
  const auto get_word = [](int word) { return word == 1 ? ~0U : 0U; };
  CHECK(add_pair_sample(0.0F, 0.0F, sample_pair<float>(0, get_word), constants).needs_refinement ==
        1);
  CHECK(add_pair_sample(0.0, 0.0, sample_pair<double>(0, get_word), constants).needs_refinement ==
        1);
  const double max_sample = refine_noisy_pair(0.0, 0.0, 0, zeros, zeros, constants).first;
  CHECK(std::abs(max_sample - std::sqrt(2 * 97 * std::numbers::ln2)) <= 1.0 / 32);
  CHECK(max_sample < kMaxNoiseMagnitude);
  CHECK(refine_noisy_pair(0.0, 0.0, 0, zeros, Block{~0U}, constants).first == 9.4375);
}

TEST_CASE("the counter carries past 32 bits") {
  const Key key{9};
  constexpr uint64_t kTile = (uint64_t{1} << 28) - 1;
  const NoiseConstants constants(1, 1);
  std::vector<float> noise(2 * kGaussiansPerTile<float>);
  dispatch_isa([&](auto isa) {
    add_gaussians<isa()>({.key = &key, .nonce = 0, .tile = kTile}, noise.data(), std::ssize(noise),
                         constants);
  });
  for (size_t i = 0; i < noise.size(); ++i) {
    REQUIRE(noise[i] ==
            compute_refined_value(0.0F, key, 0, (kTile * kGaussiansPerTile<float>)+i, constants));
  }
}

}  // namespace
}  // namespace torchlot::cpu
