// Gradients of a table, held as the rows that were looked up.
#pragma once

#include <cstdint>

namespace torchlot::cpu {

template <typename T>
struct Lookups {
  int64_t examples;
  int64_t rows_per_example;
  int64_t width;
  const int64_t* rows;  // [examples, rows_per_example]
  const T* values;      // [examples, rows_per_example, width]
};

// Sums an example's values for one row into its first lookup of that row, and zeroes the others. T
// is float or double.
template <typename T>
void merge_lookups(const Lookups<T>& lookups, T* merged);

}  // namespace torchlot::cpu
