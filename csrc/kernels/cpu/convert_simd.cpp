#include "csrc/kernels/cpu/convert_simd.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>

namespace torchlot::cpu {
namespace {

using at::vec::Vectorized;

template <typename Stored, typename Value>
constexpr bool kIsHalfAsFloat =
    c10::is_reduced_floating_point_v<Stored> && std::is_same_v<Value, float>;

// Compilers do not vectorize loops over bool.
template <typename T>
using LoadType = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;

template <typename Stored, typename Value>
C10_ALWAYS_INLINE void gather(const Stored* __restrict stored, int64_t stride, int64_t count,
                              Value* __restrict values) {
  for (int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<Value>(stored[i * stride]);  // NOLINT(bugprone-signed-char-misuse)
  }
}

template <typename Stored, typename Value>
void read_as(const Stored* stored, int64_t stride, int64_t count, Value* values) {
  if constexpr (kIsHalfAsFloat<Stored, Value>) {
    constexpr int64_t kLanes = Vectorized<Stored>::size();
    for (; stride == 1 && count >= kLanes; count -= kLanes, stored += kLanes, values += kLanes) {
      const auto [low, high] = at::vec::convert_to_float<Stored>(Vectorized<Stored>::loadu(stored));
      low.store(values);
      high.store(values + (kLanes / 2));
    }
  }
  // A compile-time stride becomes vector loads and shuffles.
  if constexpr (std::is_same_v<Stored, Value>) {
    switch (stride) {
      case 2:
        return gather(stored, 2, count, values);
      case 3:
        return gather(stored, 3, count, values);
      case 4:
        return gather(stored, 4, count, values);
      case 8:
        return gather(stored, 8, count, values);
      default:
        break;
    }
  }
  if (stride == 0 && count > 0) {
    std::fill_n(values, count, static_cast<Value>(*stored));
  } else if (stride == 1) {
    gather(stored, 1, count, values);
  } else {
    gather(stored, stride, count, values);
  }
}

template <typename Stored, typename Value>
C10_ALWAYS_INLINE bool scatter(Stored* __restrict stored, int64_t stride, int64_t count,
                               const Value* __restrict values) {
  int64_t overflow_count = 0;
  for (int64_t i = 0; i < count; ++i) {
    overflow_count += store_converted(stored[i * stride], values[i]) ? 0 : 1;
  }
  return overflow_count == 0;
}

template <typename Stored, typename Value>
bool write_as(Stored* stored, int64_t stride, int64_t count, const Value* values) {
  if constexpr (kIsHalfAsFloat<Stored, Value>) {
    constexpr int64_t kLanes = Vectorized<Stored>::size();
    for (; stride == 1 && count >= kLanes; count -= kLanes, stored += kLanes, values += kLanes) {
      at::vec::convert_from_float<Stored>(Vectorized<float>::loadu(values),
                                          Vectorized<float>::loadu(values + (kLanes / 2)))
          .store(stored);
    }
  }
  return stride == 1 ? scatter(stored, 1, count, values) : scatter(stored, stride, count, values);
}

}  // namespace

template <Isa isa, typename Value>
void read_range(const Matrix& matrix, StridedRange range, Value* values) {
  visit_type(matrix.type, [&]<typename Stored>(Stored) {
    read_as(static_cast<const LoadType<Stored>*>(matrix.data) + range.first, range.stride,
            range.count, values);
  });
}

template <Isa isa, typename Value>
void read_by_columns(const Matrix& matrix, const Submatrix& region, Value* buffer) {
  constexpr int64_t kRowBatchSize = 256;
  std::array<Value, kRowBatchSize> values;
  for (int64_t row = 0; row < region.row_count; row += kRowBatchSize) {
    const int64_t count = std::min(region.row_count - row, kRowBatchSize);
    for (int64_t column = 0; column < region.column_count; ++column) {
      read_range<isa>(matrix,
                      {.first = matrix.get_index(region.row + row, region.column + column),
                       .stride = matrix.row_stride,
                       .count = count},
                      values.data());
      for (int64_t i = 0; i < count; ++i) {
        buffer[((row + i) * region.column_count) + column] = values[i];
      }
    }
  }
}

template <Isa isa, typename Value>
bool write_range(const Matrix& matrix, StridedRange range, const Value* values) {
  return visit_type(matrix.type, [&]<typename Stored>(Stored) {
    return write_as(static_cast<Stored*>(matrix.data) + range.first, range.stride, range.count,
                    values);
  });
}

template void read_range<kCompiledIsa>(const Matrix&, StridedRange, float*);
template void read_range<kCompiledIsa>(const Matrix&, StridedRange, double*);
template void read_range<kCompiledIsa>(const Matrix&, StridedRange, int64_t*);
template void read_by_columns<kCompiledIsa>(const Matrix&, const Submatrix&, float*);
template void read_by_columns<kCompiledIsa>(const Matrix&, const Submatrix&, double*);
template void read_by_columns<kCompiledIsa>(const Matrix&, const Submatrix&, int64_t*);
template bool write_range<kCompiledIsa>(const Matrix&, StridedRange, const float*);
template bool write_range<kCompiledIsa>(const Matrix&, StridedRange, const double*);
template bool write_range<kCompiledIsa>(const Matrix&, StridedRange, const int64_t*);

}  // namespace torchlot::cpu
