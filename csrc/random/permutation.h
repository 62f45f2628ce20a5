// A random permutation with random access, in constant memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "csrc/kernels/cpu/feistel_simd.h"

namespace torchlot {

// A keyed permutation of [0, size), for a size from 1 to 2^62. It is not cryptographic.
//
// It is a Feistel network on a nearly square grid, whose width is a power of two. Less than one row
// of the grid lies past `size`, so cycle walking is rarely needed.
class Permutation {
 public:
  Permutation(int64_t size, uint64_t seed) : size_(size) {
    const int column_bits = std::max<int>(std::bit_width(static_cast<uint64_t>(size - 1)) / 2, 1);
    // Two values remain in one column after a round with probability 1 / width, so a narrow grid
    // needs more rounds to separate them.
    grid_ = {.seed = seed,
             .rows = static_cast<uint32_t>(((size - 1) >> column_bits) + 1),
             .column_bits = column_bits,
             .rounds = std::max(4, 2 + (12 / column_bits))};
  }

  int64_t operator()(int64_t position) const {
    apply({&position, 1});
    return position;
  }

  // Replaces each position by its value.
  void apply(std::span<int64_t> positions) const {
    cpu::dispatch_isa([&](auto isa) {
      cpu::permute_cells<isa()>(grid_, positions);
      for (int64_t& cell : positions) {
        while (cell >= size_) {
          cpu::permute_cells<isa()>(grid_, {&cell, 1});
        }
      }
    });
  }

 private:
  int64_t size_;
  cpu::FeistelGrid grid_;
};

}  // namespace torchlot
