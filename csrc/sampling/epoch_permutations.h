#pragma once

#include <cstdint>
#include <span>

#include "csrc/random/split_mix.h"

namespace torchlot {

// The infinite order in which one stream is read: a new permutation for each of its epochs.
//
// With `block_size` < `size`, an epoch reads blocks of that many consecutive examples. The blocks
// are shuffled, as are the examples within each. Block boundaries shift from epoch to epoch.
class EpochPermutations {
 public:
  EpochPermutations(int64_t offset, int64_t size, int64_t block_size, uint64_t seed)
      : offset_(offset), size_(size), block_size_(block_size), seed_(seed) {}

  // Sets indices[i] to `offset` plus the example at position first_position + i * stride.
  void read_indices(Uint128 first_position, int64_t stride, std::span<int64_t> indices) const;

 private:
  // `length` examples from `first_example`, which an epoch reads starting at `first_position`.
  struct Block {
    int64_t first_position;
    int64_t first_example;
    int64_t length;
  };

  [[nodiscard]] Block find_block(uint64_t epoch, uint64_t seed, int64_t position) const;

  int64_t offset_;
  int64_t size_;
  int64_t block_size_;
  uint64_t seed_;
};

}  // namespace torchlot
