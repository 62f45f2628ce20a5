#include "csrc/kernels/cpu/feistel_simd.h"

#include <c10/macros/Macros.h>

#include <algorithm>
#include <array>

#include "csrc/random/split_mix.h"

namespace torchlot::cpu {
namespace {

constexpr size_t kLanes = kVectorBytes / sizeof(uint32_t);

// The key enters at two stages, so that no two keys give translations of one function.
C10_ALWAYS_INLINE uint32_t hash_with_key(uint64_t key, uint32_t value) {
  value = (value ^ static_cast<uint32_t>(key)) * 0x9e3779b1U;
  value = ((value ^ (value >> 16)) + static_cast<uint32_t>(key >> 32)) * 0x85ebca6bU;
  value = (value ^ (value >> 13)) * 0xc2b2ae35U;
  return value ^ (value >> 16);
}

// Applies each round to up to `width` cells at once.
template <size_t width>
void permute_tile(FeistelGrid grid, int64_t* cells, size_t count) {
  const uint32_t column_mask = (1U << grid.column_bits) - 1;
  alignas(64) std::array<uint32_t, width> rows{};
  alignas(64) std::array<uint32_t, width> columns{};
  for (size_t i = 0; i < count; ++i) {
    rows[i] = static_cast<uint32_t>(cells[i] >> grid.column_bits);
    columns[i] = static_cast<uint32_t>(cells[i]) & column_mask;
  }
  for (int64_t round = 0; round < grid.rounds; ++round) {
    const uint64_t row_key = split_mix(grid.seed, 2 * round);
    const uint64_t column_key = split_mix(grid.seed, (2 * round) + 1);
#pragma omp simd
    for (size_t i = 0; i < width; ++i) {
      const uint64_t scaled = uint64_t{hash_with_key(row_key, columns[i])} * grid.rows;
      const uint32_t row = rows[i] + static_cast<uint32_t>(scaled >> 32);
      rows[i] = std::min(row, row - grid.rows);  // the remainder, since the difference wraps
    }
#pragma omp simd
    for (size_t i = 0; i < width; ++i) {
      columns[i] = (columns[i] + hash_with_key(column_key, rows[i])) & column_mask;
    }
  }
  for (size_t i = 0; i < count; ++i) {
    cells[i] = (int64_t{rows[i]} << grid.column_bits) | columns[i];
  }
}

}  // namespace

// The rounds are latency-bound, so a wide tile costs little more than a narrow one.
template <Isa isa>
void permute_cells(FeistelGrid grid, std::span<int64_t> cells) {
  while (cells.size() > kLanes) {
    const size_t count = std::min(cells.size(), 4 * kLanes);
    permute_tile<4 * kLanes>(grid, cells.data(), count);
    cells = cells.subspan(count);
  }
  if (cells.size() > 2) {
    permute_tile<kLanes>(grid, cells.data(), cells.size());
    return;
  }
  for (int64_t& cell : cells) {
    permute_tile<1>(grid, &cell, 1);
  }
}

template void permute_cells<kCompiledIsa>(FeistelGrid, std::span<int64_t>);

}  // namespace torchlot::cpu
