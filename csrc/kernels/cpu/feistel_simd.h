// A Feistel network on the cells of a grid. Its values do not depend on the instruction set.
#pragma once

#include <cstdint>
#include <span>

#include "csrc/kernels/cpu/isa.h"

namespace torchlot::cpu {

// Cell c is in row c >> column_bits. There are at most 2^31 rows, and as many columns.
struct FeistelGrid {
  uint64_t seed;
  uint32_t rows;
  int column_bits;
  int rounds;
};

// Replaces each cell by its image under the permutation.
template <Isa isa>
void permute_cells(FeistelGrid grid, std::span<int64_t> cells);

}  // namespace torchlot::cpu
