#include "csrc/kernels/cpu/random_simd.h"

#include <bit>
#include <cstring>
#include <utility>

namespace torchlot::cpu {
namespace {

// GCC vector extensions, since at::vec has neither unsigned lanes nor a rotation.
constexpr int kLanes = kVectorBytes / sizeof(uint32_t);
using Lanes = uint32_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));

template <int bytes, int... index>
C10_ALWAYS_INLINE Lanes rotate_bytes(Lanes lanes, std::integer_sequence<int, index...>) {
  const auto input_bytes = std::bit_cast<Bytes>(lanes);
  return std::bit_cast<Lanes>(Bytes{input_bytes[(index & ~3) | ((index - bytes) & 3)]...});
}

template <int bits>
C10_ALWAYS_INLINE Lanes rotate_lanes(Lanes lanes) {
  if constexpr (kCompiledIsa == Isa::kAvx2 && bits % 8 == 0) {
    // One shuffle instead of three AVX2 instructions.
    return rotate_bytes<bits / 8>(lanes, std::make_integer_sequence<int, kVectorBytes>{});
  } else {
    return (lanes << bits) | (lanes >> (32 - bits));
  }
}

// One word of each of many blocks. A block has only four independent operations at a time, so one
// vector of blocks would use half of a wide core's execution ports.
struct Words {
  Lanes low;
  Lanes high;
};

C10_ALWAYS_INLINE Words operator+(const Words& a, const Words& b) {
  return {.low = a.low + b.low, .high = a.high + b.high};
}

C10_ALWAYS_INLINE Words operator+(const Words& a, uint32_t b) {
  return {.low = a.low + b, .high = a.high + b};
}

C10_ALWAYS_INLINE Words operator^(const Words& a, const Words& b) {
  return {.low = a.low ^ b.low, .high = a.high ^ b.high};
}

template <int bits>
C10_ALWAYS_INLINE Words rotate_left(const Words& words) {
  return {.low = rotate_lanes<bits>(words.low), .high = rotate_lanes<bits>(words.high)};
}

// The number of tiles generated together: the fewest that fill `Words`.
constexpr int kTiles = ceil_div(int64_t{2} * kLanes, kTileBlocks);
constexpr int kBlocks = kTiles * kTileBlocks;

// words[w][b] is word w of block b.
using TileWords = std::array<std::array<uint32_t, kBlocks>, kBlockWords>;

void fill_tiles(const TileAddress& address, TileWords& words) {
  Lanes lane_indices{};
  for (int lane = 0; lane < kLanes; ++lane) {
    lane_indices[lane] = lane;
  }
  for (int block = 0; block < kBlocks; block += 2 * kLanes) {
    // A vector starts at a multiple of its length, so the low half never carries within it.
    const uint64_t first = (address.tile * kTileBlocks) + block;
    const uint64_t second = first + kLanes;
    const auto block_words =
        chacha_words(*address.key, address.nonce,
                     Words{.low = lane_indices + static_cast<uint32_t>(first),
                           .high = lane_indices + static_cast<uint32_t>(second)},
                     Words{.low = Lanes{} + static_cast<uint32_t>(first >> 32),
                           .high = Lanes{} + static_cast<uint32_t>(second >> 32)});
#pragma GCC unroll 16
    for (int word = 0; word < kBlockWords; ++word) {
      std::memcpy(&words[word][block], &block_words[word].low, sizeof(Lanes));
      std::memcpy(&words[word][block + kLanes], &block_words[word].high, sizeof(Lanes));
    }
  }
}

// The samples of one tile, indexed by [pair][block].
template <typename Real>
struct TileSamples {
  using Rows = std::array<std::array<Real, kTileBlocks>, kGaussianPairsPerBlock<Real>>;
  Rows first;
  Rows second;
  Rows radius;
};

template <typename Real>
void fill_samples(const TileWords& words, int first_block, TileSamples<Real>& samples) {
#pragma GCC ivdep
  for (int block = 0; block < kTileBlocks; ++block) {
    // Unrolled, so that the compiler can interleave the pairs' long dependency chains.
#pragma GCC unroll 8
    for (int pair = 0; pair < kGaussianPairsPerBlock<Real>; ++pair) {
      const PairSample<Real> sample =
          sample_pair<Real>(pair, [&](int word) { return words[word][first_block + block]; });
      samples.first[pair][block] = sample.gaussians.first;
      samples.second[pair][block] = sample.gaussians.second;
      samples.radius[pair][block] = sample.radius;
    }
  }
}

// Adds noise to one full tile in place.
template <typename Real>
void add_to_tile(const TileAddress& address, const TileSamples<Real>& samples,
                 Real* __restrict values, const NoiseConstants& constants) {
  std::array<std::array<uint32_t, kTileBlocks>, kGaussianPairsPerBlock<Real>> needs_refinement;
  uint32_t any_needs_refinement = 0;
  for (int pair = 0; pair < kGaussianPairsPerBlock<Real>; ++pair) {
    Real* const row = values + (2 * kTileBlocks * pair);
#pragma GCC unroll 1
    for (int block = 0; block < kTileBlocks; ++block) {
      const Real first = row[block];
      const Real second = row[kTileBlocks + block];
      const NoisyPair<Real> noisy =
          add_pair_sample(first, second,
                          {.gaussians = {.first = samples.first[pair][block],
                                         .second = samples.second[pair][block]},
                           .radius = samples.radius[pair][block]},
                          constants);
      row[block] = noisy.needs_refinement != 0 ? first : noisy.first;
      row[kTileBlocks + block] = noisy.needs_refinement != 0 ? second : noisy.second;
      needs_refinement[pair][block] = noisy.needs_refinement;
      any_needs_refinement |= noisy.needs_refinement;
    }
  }
  for (int pair = 0; any_needs_refinement != 0 && pair < kGaussianPairsPerBlock<Real>; ++pair) {
    Real* const row = values + (2 * kTileBlocks * pair);
    for (int block = 0; block < kTileBlocks; ++block) {
      if (needs_refinement[pair][block] != 0) {
        const GaussianPair<Real> refined =
            refine_noisy_pair(row[block], row[kTileBlocks + block], pair, *address.key,
                              address.nonce, (address.tile * kTileBlocks) + block, constants);
        row[block] = refined.first;
        row[kTileBlocks + block] = refined.second;
      }
    }
  }
}

}  // namespace

template <Isa isa, typename T>
void add_gaussians(TileAddress start, T* data, int64_t count, const NoiseConstants& constants) {
  using Real = Widened<T>;
  constexpr int64_t kLength = kGaussiansPerTile<T>;
  alignas(64) TileWords words;
  alignas(64) TileSamples<Real> samples;
  alignas(64) std::array<Real, kLength> widened{};
  for (int tile = 0; count > 0; count -= kLength, data += kLength, ++start.tile, ++tile) {
    // Prefetch the data while its noise is generated.
    for (int64_t i = 0; i < kLength; i += 64 / sizeof(T)) {
      __builtin_prefetch(data + i, 1);
    }
    if (tile % kTiles == 0) {
      fill_tiles(start, words);
    }
    fill_samples(words, tile % kTiles * kTileBlocks, samples);
    if constexpr (std::is_same_v<T, Real>) {
      if (count >= kLength) {
        add_to_tile(start, samples, data, constants);
        continue;
      }
    }
    const int64_t length = count < kLength ? count : kLength;
    for (int64_t i = 0; i < length; ++i) {
      widened[i] = static_cast<Real>(data[i]);
    }
    add_to_tile(start, samples, widened.data(), constants);
    for (int64_t i = 0; i < length; ++i) {
      data[i] = static_cast<T>(widened[i]);
    }
  }
}

template <Isa isa>
std::span<int64_t> generate_gaps(TileAddress& address, Geometric distribution, GapBuffer& buffer) {
  static_assert(kTiles * kGapsPerTile <= std::tuple_size_v<GapBuffer>);
  alignas(64) TileWords words;
  fill_tiles(address, words);
  address.tile += kTiles;
  int64_t* out = buffer.data();
  for (int first = 0; first < kBlocks; first += kTileBlocks) {
    for (int word = 0; word < kBlockWords; word += kWordsPerGap, out += kTileBlocks) {
#pragma omp simd
      for (int i = 0; i < kTileBlocks; ++i) {
        const int block = first + i;
        const uint64_t extra_bits =
            (uint64_t{words[word + 2][block]} << 32) | words[word + 3][block];
        out[i] = distribution(words[word][block], words[word + 1][block], extra_bits);
      }
    }
  }
  return {buffer.data(), out};
}

#define TORCHLOT_INSTANTIATE(T)                                                             \
  template void add_gaussians<kCompiledIsa, T>(TileAddress, std::add_pointer_t<T>, int64_t, \
                                               const NoiseConstants&);
TORCHLOT_FOR_EACH_FLOAT(TORCHLOT_INSTANTIATE)
template std::span<int64_t> generate_gaps<kCompiledIsa>(TileAddress&, Geometric, GapBuffer&);

}  // namespace torchlot::cpu
