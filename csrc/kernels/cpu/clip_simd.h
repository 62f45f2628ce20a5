// The inner loops of clipping. Both accumulate in double: squares of floats then neither overflow
// nor underflow, and a sum of many rows is rounded once.
#pragma once

#include <cstdint>
#include <span>

#include "csrc/kernels/cpu/isa.h"
#include "csrc/kernels/floats.h"

namespace torchlot::cpu {

// The Euclidean norm. It is finite if the values are and it fits a double.
template <Isa isa, typename T>
double compute_norm(const T* values, int64_t count);

struct WeightedRow {
  int64_t row;
  double weight;
};

// What to prefetch while rows are accumulated.
enum class PrefetchMode : uint8_t {
  kLaterRows,  // for short rows, which the hardware prefetcher detects too late
  kAlongRows,
  kAlongRowsNonTemporal,  // for rows that are not read again
};

// sums[j] += weight * values[row * row_stride + j] over `rows` in order, for j < column_count.
template <Isa isa, typename T>
void add_rows(const T* values, int64_t row_stride, int64_t column_count,
              std::span<const WeightedRow> rows, PrefetchMode prefetch_mode, double* sums);

}  // namespace torchlot::cpu
