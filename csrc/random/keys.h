// Key generation, and key derivation that gives each use an independent random stream.
#pragma once

#include <cstdint>
#include <optional>

#include "csrc/random/chacha.h"

namespace torchlot {

// Seeded runs depend on these values, so they must not change.
enum class Purpose : uint8_t {
  kSampling = 1,
  kTruncation = 2,
  kNoise = 3,
  kForkedProcess = 4,
  kShuffling = 5,
  kGraphReplay = 6
};

Key key_from_entropy();

// The low 256 bits of `seed` in two's complement, so that an arbitrary-precision seed keeps its
// entropy.
template <typename Integer>
Key expand_seed(Integer seed) {
  Key key{};
  for (uint32_t& word : key) {
    word = static_cast<uint32_t>(seed);
    seed >>= 32;
  }
  return key;
}

// The key that the Python samplers and noise use for the same seed.
Key key_from_seed(int64_t seed);

// An independent key for the `index`-th use of `parent` for `purpose`.
TORCHLOT_HOST_DEVICE Key derive_key(const Key& parent, Purpose purpose, uint64_t index) {
  const Block block = chacha_block(parent, static_cast<uint64_t>(purpose), index);
  return {block[0], block[1], block[2], block[3], block[4], block[5], block[6], block[7]};
}

// Generates one key for each noise sample.
//
// Without a seed each key comes from operating-system entropy. There is then no state that a
// fork, a copy or a checkpoint could replay.
class NoiseKeySequence {
 public:
  explicit NoiseKeySequence(std::optional<Key> seed);

  Key generate_key();

  // Advances a seeded sequence to `key_count` generated keys. It never rewinds.
  void skip_to(uint64_t key_count);

  // With `key_count()`, the state of a seeded sequence. A forked process derives its own seed.
  const std::optional<Key>& seed();
  [[nodiscard]] uint64_t key_count() const { return key_count_; }

 private:
  std::optional<Key> seed_;
  int64_t process_id_;
  uint64_t key_count_ = 0;
};

// Exactly uniform integers, one at a time.
class UniformIntegers {
 public:
  UniformIntegers(const Key& key, uint64_t nonce) : key_(key), nonce_(nonce) {}

  uint64_t sample_below(uint64_t bound);

 private:
  uint64_t generate_bits();

  Key key_;
  uint64_t nonce_;
  uint64_t consumed_word_count_ = 0;
  Block block_{};
};

}  // namespace torchlot
