// The mapping from ChaCha words to each element's noisy value. Every backend follows this layout
// and arithmetic, so a seed gives the same bits on all of them.
//
// A tile is generated from 16 consecutive blocks. Block b yields several Gaussian pairs, and pair p
// goes to the tile's elements 32 p + b and 32 p + 16 + b.
//
// x + stddev * z is rounded to a grid that depends on stddev alone, since the set of floats that
// the unrounded sum can equal would reveal x. Where the error of z could change the grid cell, the
// pair is recomputed in double with more random bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "csrc/kernels/floats.h"
#include "csrc/random/chacha.h"
#include "csrc/random/transforms.h"

namespace torchlot {

inline constexpr int64_t kTileBlocks = 16;

// The radius takes two words. The angle takes one for float, and two for double.
template <typename T>
inline constexpr int kWordsPerGaussianPair = sizeof(Widened<T>) == 4 ? 3 : 4;

template <typename T>
inline constexpr int kGaussianPairsPerBlock = kBlockWords / kWordsPerGaussianPair<T>;

template <typename T>
inline constexpr int64_t kGaussiansPerTile = 2 * kTileBlocks * kGaussianPairsPerBlock<T>;

// An upper bound on |z| plus half a grid spacing, in standard deviations.
inline constexpr double kMaxNoiseMagnitude = 12;

// A nonzero stddev must be in this range, where no step of `round_noisy_sum<double>` overflows or
// underflows.
inline constexpr double kMinNoiseStddev = 1e-280;
inline constexpr double kMaxNoiseStddev = 1e280;

// A float sample with radius r is within kRadiusError * r + kInverseRadiusError / r of the exact
// one, including the roundings that scale it and add it, and a GPU's approximate division and root.
inline constexpr double kRadiusError = 0x1p-20;
inline constexpr double kInverseRadiusError = 0x1p-22;

// A radius whose high word is 0 is above this. It has only 32 random bits left.
inline constexpr double kTailRadius = 6.66;

// The power of two in (stddev / 32, stddev / 16], or 0 if `stddev` is 0.
inline double compute_grid_spacing(double stddev) {
  return stddev > 0 ? std::ldexp(1.0, std::ilogb(stddev) - 4) : 0;
}

// All zeros leaves values unchanged.
template <typename Real>
struct NoiseGrid {
  Real stddev = 0;
  Real limit = 0;  // the smallest value whose ulp is the grid spacing
  Real rounding_bias = 0;

  NoiseGrid() = default;
  explicit NoiseGrid(double deviation)
      : stddev(static_cast<Real>(deviation)),
        limit(static_cast<Real>(std::ldexp(compute_grid_spacing(deviation), kFractionBits<Real>))),
        rounding_bias(Real{1.5} * limit) {}
};

// The constants of one call, computed on the host.
struct NoiseConstants {
  NoiseGrid<double> double_grid;
  double double_scale;
  NoiseGrid<float> float_grid;
  float float_scale;
  float half_spacing = 1;
  float radius_error = 0;
  float inverse_radius_error = -1;

  NoiseConstants(double stddev, double scale)
      : double_grid(stddev), double_scale(scale), float_scale(static_cast<float>(scale)) {
    if (stddev >= 0x1p-90 && stddev <= 0x1p100) {
      float_grid = NoiseGrid<float>(stddev);
      half_spacing = static_cast<float>(compute_grid_spacing(stddev) / 2);
      radius_error = static_cast<float>(stddev * kRadiusError);
      inverse_radius_error = static_cast<float>(stddev * kInverseRadiusError);
    } else if (stddev > 0) {
      // The grid is outside float's range, so every pair is recomputed in double.
      inverse_radius_error = std::numeric_limits<float>::infinity();
    }
  }

  template <typename Real>
  [[nodiscard]] TORCHLOT_HOST_DEVICE Real apply_scale(Real sum) const {
    if constexpr (sizeof(Real) == 4) {
      return sum * float_scale;
    } else {
      return sum * double_scale;
    }
  }
};

template <typename Real>
struct RoundedSum {
  Real value;
  Real distance;  // from the unrounded sum
};

// The grid point nearest to x + stddev * gaussian. Noise is added to x's exact offset from the
// grid, so the cell is equally accurate for any x. The last addition is of two grid points: if it
// rounds, its result still depends on their exact sum alone. A zero is always positive.
template <typename Real>
TORCHLOT_HOST_DEVICE RoundedSum<Real> round_noisy_sum(Real x, Real gaussian,
                                                      const NoiseGrid<Real>& grid) {
  const Real small = std::abs(x) < grid.limit ? x : 0;  // a larger x is on the grid
  const Real bias = std::copysign(grid.limit, small);
  const Real offset = small - ((small + bias) - bias);
  const Real noisy_offset = offset + (grid.stddev * gaussian);
  const Real rounded_offset = (noisy_offset + grid.rounding_bias) - grid.rounding_bias;
  return {.value = (x - offset) + rounded_offset,
          .distance = std::abs(noisy_offset - rounded_offset)};
}

template <typename Real>
struct PairSample {
  GaussianPair<Real> gaussians;
  Real radius;
};

// `get_word(w)` returns word w of the block.
template <typename Real, typename GetWord>
TORCHLOT_HOST_DEVICE PairSample<Real> sample_pair(int pair, const GetWord& get_word) {
  constexpr int kWords = kWordsPerGaussianPair<Real>;
  const int word = pair * kWords;
  const Real radius = std::sqrt(2 * sample_exponential<Real>(get_word(word), get_word(word + 1)));
  return {.gaussians = sample_direction(radius, get_word(word + 2),
                                        kWords == 4 ? get_word(word + 3) : 1U << 31),
          .radius = radius};
}

template <typename Real>
struct NoisyPair {
  Real first;
  Real second;
  // If 1, use `refine_noisy_pair` instead. GCC does not vectorize a loop over a bool member.
  uint32_t needs_refinement;
};

// Adds `sample` to two elements, and rounds and scales the sums.
template <typename Real>
TORCHLOT_HOST_DEVICE NoisyPair<Real> add_pair_sample(Real first, Real second,
                                                     const PairSample<Real>& sample,
                                                     const NoiseConstants& constants) {
  const auto round_sum = [&](Real x, Real gaussian) {
    if constexpr (sizeof(Real) == 4) {
      return round_noisy_sum(x, gaussian, constants.float_grid);
    } else {
      return round_noisy_sum(x, gaussian, constants.double_grid);
    }
  };
  const RoundedSum<Real> a = round_sum(first, sample.gaussians.first);
  const RoundedSum<Real> b = round_sum(second, sample.gaussians.second);
  const Real radius = sample.radius;
  bool needs_refinement = radius > static_cast<Real>(kTailRadius);
  if constexpr (sizeof(Real) == 4) {
    const float max_distance = a.distance > b.distance ? a.distance : b.distance;
    const float margin = constants.half_spacing - max_distance - (constants.radius_error * radius);
    needs_refinement |= margin * radius <= constants.inverse_radius_error;
  }
  return {.first = constants.apply_scale(a.value),
          .second = constants.apply_scale(b.value),
          .needs_refinement = needs_refinement ? 1U : 0U};
}

// `sample_pair` and `add_pair_sample` in double. `extra_words` supplies the low bits of the angle
// and of a radius in the far tail, which then reaches 11.6.
template <typename Real>
TORCHLOT_HOST_DEVICE GaussianPair<Real> refine_noisy_pair(Real first, Real second, int pair,
                                                          const Block& words,
                                                          const Block& extra_words,
                                                          const NoiseConstants& constants) {
  // A variable index would move the block from a GPU's registers to local memory.
  const auto select_word = [pair_bit = 1U << pair](const Block& block, int position) {
    uint32_t word = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kGaussianPairsPerBlock<Real>; ++i) {
      word |= block[(i * kWordsPerGaussianPair<Real>)+position] & (0U - ((pair_bit >> i) & 1U));
    }
    return word;
  };
  const uint32_t high = select_word(words, 0);
  const uint32_t low = select_word(words, 1);
  const bool is_tail = high == 0;
  const double exponential =
      sample_exponential<double>(is_tail ? low : high,
                                 is_tail ? select_word(extra_words, 0) : low) +
      (is_tail ? 32 * std::numbers::ln2 : 0);
  const GaussianPair<double> gaussians =
      sample_direction(std::sqrt(2 * exponential), select_word(words, 2),
                       sizeof(Real) == 4 ? select_word(extra_words, 1) : select_word(words, 3));
  const auto add_noise = [&](double x, double gaussian) {
    const double sum = round_noisy_sum(x, gaussian, constants.double_grid).value;
    return constants.apply_scale(static_cast<Real>(sum));
  };
  return {.first = add_noise(first, gaussians.first),
          .second = add_noise(second, gaussians.second)};
}

// The extra words are those of the same block, with the top bit of the nonce set.
template <typename Real>
TORCHLOT_HOST_DEVICE GaussianPair<Real> refine_noisy_pair(Real first, Real second, int pair,
                                                          const Key& key, uint64_t nonce,
                                                          uint64_t counter,
                                                          const NoiseConstants& constants) {
  return refine_noisy_pair(first, second, pair, chacha_block(key, nonce, counter),
                           chacha_block(key, nonce | (uint64_t{1} << 63), counter), constants);
}

}  // namespace torchlot
