#include "csrc/kernels/cpu/gram_simd.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <functional>

namespace torchlot::cpu {
namespace {

using Vec = at::vec::Vectorized<float>;

// A tile of dot products lives in registers, with the lanes along the rows.
constexpr int kHeight = 4;
constexpr int kWidth = kCompiledIsa == Isa::kAvx512 ? 4 : 2;

// A short tile repeats the last row.
template <int count>
std::array<const float*, count> rows_from(const GramChunk& chunk, int64_t first) {
  std::array<const float*, count> rows{};
  for (int i = 0; i < count; ++i) {
    rows[i] = chunk.values + (std::min(first + i, chunk.rows - 1) * chunk.row_stride);
  }
  return rows;
}

void gram_of_tile(const GramChunk& chunk, int64_t top, int64_t left) {
  const auto down = rows_from<kHeight>(chunk, top);
  const auto across = rows_from<kWidth>(chunk, left);
  std::array<Vec, size_t{kHeight} * kWidth> sums;
  sums.fill(Vec(0));
  const auto add = [&](const auto& load) {
#pragma GCC unroll 4
    for (int j = 0; j < kWidth; ++j) {
      const Vec other = load(across[j]);
#pragma GCC unroll 4
      for (int i = 0; i < kHeight; ++i) {
        sums[(i * kWidth) + j] = at::vec::fmadd(load(down[i]), other, sums[(i * kWidth) + j]);
      }
    }
  };
  int64_t column = 0;
  for (; column + Vec::size() <= chunk.columns; column += Vec::size()) {
    add([column](const float* row) { return Vec::loadu(row + column); });
  }
  if (const int64_t rest = chunk.columns - column; rest > 0) {
    add([column, rest](const float* row) { return Vec::loadu(row + column, rest); });
  }
#pragma GCC unroll 16
  for (int entry = 0; entry < kHeight * kWidth; ++entry) {
    chunk.store(top + (entry / kWidth), left + (entry % kWidth),
                at::vec::vec_reduce_all<float>(std::plus<>(), sums[entry]));
  }
}

}  // namespace

template <Isa isa>
void compute_chunk_gram(const GramChunk& chunk) {
  for (int64_t top = 0; top < chunk.rows; top += kHeight) {
    for (int64_t left = 0; left < std::min(top + kHeight, chunk.rows); left += kWidth) {
      gram_of_tile(chunk, top, left);
    }
  }
}

template void compute_chunk_gram<kCompiledIsa>(const GramChunk&);

}  // namespace torchlot::cpu
