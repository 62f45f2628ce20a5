// Copies elements between a matrix of any type and strides, and a contiguous buffer of a compute
// type. A kernel is then instantiated only for float, double and int64_t.
#pragma once

#include <cstdint>

#include "csrc/kernels/cpu/isa.h"
#include "csrc/kernels/segments.h"

namespace torchlot::cpu {

// Elements first, first + stride, ... of a matrix.
struct StridedRange {
  int64_t first;
  int64_t stride;
  int64_t count;
};

template <Isa isa, typename Value>
void read_range(const Matrix& matrix, StridedRange range, Value* values);

// Returns false if an integer overflows the matrix's type.
template <Isa isa, typename Value>
bool write_range(const Matrix& matrix, StridedRange range, const Value* values);

// A rectangular region of a matrix. Its buffer is row-major.
struct Submatrix {
  int64_t row;
  int64_t row_count;
  int64_t column;
  int64_t column_count;

  [[nodiscard]] C10_ALWAYS_INLINE bool is_single_range(const Matrix& matrix) const {
    return column_count == 1 || matrix.row_stride == column_count * matrix.column_stride;
  }

  // Calls `body(range, buffer_offset)` for the fewest ranges that cover the region.
  template <typename Body>
  C10_ALWAYS_INLINE void for_each_range(const Matrix& matrix, const Body& body) const {
    const int64_t first = matrix.get_index(row, column);
    if (column_count == 1) {
      body(StridedRange{.first = first, .stride = matrix.row_stride, .count = row_count}, 0);
    } else if (is_single_range(matrix)) {
      body(
          StridedRange{
              .first = first, .stride = matrix.column_stride, .count = row_count * column_count},
          0);
    } else {
      for (int64_t i = 0; i < row_count; ++i) {
        body(StridedRange{.first = first + (i * matrix.row_stride),
                          .stride = matrix.column_stride,
                          .count = column_count},
             i * column_count);
      }
    }
  }

  // The region's address in `matrix` if it has its buffer's type and layout there, or else null.
  template <typename Value>
  [[nodiscard]] C10_ALWAYS_INLINE Value* get_packed_pointer(const Matrix& matrix) const {
    const bool is_packed = (column_count == 1 || matrix.column_stride == 1) &&
                           (row_count == 1 || matrix.row_stride == column_count);
    return is_packed && matrix.type == c10::CppTypeToScalarType<Value>::value
               ? static_cast<Value*>(matrix.data) + matrix.get_index(row, column)
               : nullptr;
  }
};

// Short non-adjacent rows would each cost a call, so they are read column by column.
template <Isa isa, typename Value>
void read_by_columns(const Matrix& matrix, const Submatrix& region, Value* buffer);

template <Isa isa, typename Value>
void copy_region(const Matrix& matrix, const Submatrix& region, Value* buffer) {
  if (region.column_count < 8 && !region.is_single_range(matrix)) {
    read_by_columns<isa>(matrix, region, buffer);
    return;
  }
  region.for_each_range(matrix, [&](StridedRange range, int64_t offset) {
    read_range<isa>(matrix, range, buffer + offset);
  });
}

// Returns the region's values: in `matrix` itself if possible, or else copied to `buffer`.
template <Isa isa, typename Value>
const Value* read_region(const Matrix& matrix, const Submatrix& region, Value* buffer) {
  if (const Value* values = region.get_packed_pointer<Value>(matrix)) {
    return values;
  }
  copy_region<isa>(matrix, region, buffer);
  return buffer;
}

template <Isa isa, typename Value>
bool write_region(const Matrix& matrix, const Submatrix& region, const Value* buffer) {
  bool in_range = true;
  region.for_each_range(matrix, [&](StridedRange range, int64_t offset) {
    in_range = write_range<isa>(matrix, range, buffer + offset) && in_range;
  });
  return in_range;
}

}  // namespace torchlot::cpu
