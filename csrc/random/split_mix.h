// Fast non-cryptographic random bits for shuffling. Do not use them for privacy.
#pragma once

#include <cstdint>

namespace torchlot {

using Uint128 = unsigned __int128;

// 2^64 divided by the golden ratio. Its multiples modulo 2^64 form a low-discrepancy sequence.
inline constexpr uint64_t kGoldenGamma = 0x9e3779b97f4a7c15;

// Value `index` of the SplitMix64 sequence that starts at `seed`.
constexpr uint64_t split_mix(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index * kGoldenGamma);
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

// Scales 64 bits to [0, bound).
constexpr int64_t scale_to_range(uint64_t bits, int64_t bound) {
  return static_cast<int64_t>((Uint128{bits} * static_cast<uint64_t>(bound)) >> 64);
}

}  // namespace torchlot
