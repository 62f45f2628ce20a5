// The ChaCha block function (Bernstein, 2008), with a 64-bit counter and a 64-bit nonce.
#pragma once

#include <array>
#include <cstdint>

#include "csrc/elementary.h"

namespace torchlot {

inline constexpr int kChaChaRounds = 12;
inline constexpr int kBlockWords = 16;

using Key = std::array<uint32_t, 8>;
using Block = std::array<uint32_t, kBlockWords>;

// SIMD word types overload this.
template <int bits>
TORCHLOT_HOST_DEVICE uint32_t rotate_left(uint32_t word) {
  return (word << bits) | (word >> (32 - bits));
}

namespace detail {

template <int bits, typename Word>
TORCHLOT_HOST_DEVICE void add_xor_rotate(Word& sum, const Word& addend, Word& target) {
  sum = sum + addend;
  target = rotate_left<bits>(target ^ sum);
}

template <typename Word>
TORCHLOT_HOST_DEVICE void quarter_round(Word& a, Word& b, Word& c, Word& d) {
  add_xor_rotate<16>(a, b, d);
  add_xor_rotate<12>(c, d, b);
  add_xor_rotate<8>(a, b, d);
  add_xor_rotate<7>(c, d, b);
}

}  // namespace detail

// `Word` is uint32_t for one block, or a vector of them for one block in each lane.
template <int rounds = kChaChaRounds, typename Word>
TORCHLOT_HOST_DEVICE std::array<Word, kBlockWords> chacha_words(const Key& key, uint64_t nonce,
                                                                const Word& counter_low,
                                                                const Word& counter_high) {
  const Word zero{};
  // clang-format off
  const std::array<Word, kBlockWords> initial_state{
      zero + 0x61707865U, zero + 0x3320646eU, zero + 0x79622d32U, zero + 0x6b206574U,
      zero + key[0],      zero + key[1],      zero + key[2],      zero + key[3],
      zero + key[4],      zero + key[5],      zero + key[6],      zero + key[7],
      counter_low,        counter_high,
      zero + static_cast<uint32_t>(nonce),    zero + static_cast<uint32_t>(nonce >> 32)};
  // clang-format on
  auto x = initial_state;
#pragma GCC unroll 6
  for (int round = 0; round < rounds; round += 2) {
    detail::quarter_round(x[0], x[4], x[8], x[12]);
    detail::quarter_round(x[1], x[5], x[9], x[13]);
    detail::quarter_round(x[2], x[6], x[10], x[14]);
    detail::quarter_round(x[3], x[7], x[11], x[15]);
    detail::quarter_round(x[0], x[5], x[10], x[15]);
    detail::quarter_round(x[1], x[6], x[11], x[12]);
    detail::quarter_round(x[2], x[7], x[8], x[13]);
    detail::quarter_round(x[3], x[4], x[9], x[14]);
  }
#pragma GCC unroll 16
  for (int word = 0; word < kBlockWords; ++word) {
    x[word] = x[word] + initial_state[word];
  }
  return x;
}

template <int rounds = kChaChaRounds>
TORCHLOT_HOST_DEVICE Block chacha_block(const Key& key, uint64_t nonce, uint64_t counter) {
  return chacha_words<rounds>(key, nonce, static_cast<uint32_t>(counter),
                              static_cast<uint32_t>(counter >> 32));
}

}  // namespace torchlot
