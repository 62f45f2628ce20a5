#include "csrc/random/keys.h"

#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <system_error>

namespace torchlot {

Key key_from_entropy() {
  Key key{};
  if (getentropy(key.data(), sizeof(key)) != 0) {
    throw std::system_error(errno, std::generic_category(), "getentropy failed to generate a key");
  }
  return key;
}

Key key_from_seed(int64_t seed) { return expand_seed(seed); }

NoiseKeySequence::NoiseKeySequence(std::optional<Key> seed) : seed_(seed), process_id_(getpid()) {}

Key NoiseKeySequence::generate_key() {
  const std::optional<Key>& parent = seed();
  return parent ? derive_key(*parent, Purpose::kNoise, key_count_++) : key_from_entropy();
}

const std::optional<Key>& NoiseKeySequence::seed() {
  if (const int64_t process_id = getpid(); seed_ && process_id != process_id_) {
    seed_ = derive_key(*seed_, Purpose::kForkedProcess, process_id);
    process_id_ = process_id;
  }
  return seed_;
}

void NoiseKeySequence::skip_to(uint64_t key_count) { key_count_ = std::max(key_count_, key_count); }

uint64_t UniformIntegers::sample_below(uint64_t bound) {
  // Rejection sampling avoids modulo bias.
  const uint64_t mask = std::bit_ceil(bound) - 1;
  uint64_t value = generate_bits() & mask;
  while (value >= bound) {
    value = generate_bits() & mask;
  }
  return value;
}

uint64_t UniformIntegers::generate_bits() {
  const uint64_t word = consumed_word_count_ % kBlockWords;
  if (word == 0) {
    block_ = chacha_block(key_, nonce_, consumed_word_count_ / kBlockWords);
  }
  consumed_word_count_ += 2;
  return (uint64_t{block_[word]} << 32) | block_[word + 1];
}

}  // namespace torchlot
