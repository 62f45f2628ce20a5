// The arguments of a segmented reduction and of its backward pass, on any backend.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <cstdint>

#include "csrc/elementary.h"
#include "csrc/kernels/floats.h"

namespace torchlot {

enum class Reduction : uint8_t {
  kSum,
  kMean,
  kProd,
  kMin,
  kMax,
  kNorm,
  kLogSumExp,
  kArgMin,
  kArgMax,
};

struct Matrix {
  void* data = nullptr;
  c10::ScalarType type = c10::ScalarType::Float;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  [[nodiscard]] TORCHLOT_HOST_DEVICE int64_t get_index(int64_t row, int64_t column) const {
    return (row * row_stride) + (column * column_stride);
  }
};

// A point on the merge path, which visits each segment's rows and then the segment's end. Equal
// path lengths are equal work, for one huge segment as for many empty ones.
struct PathPoint {
  int64_t segment;
  int64_t row;
};

// Segment s is rows get_offset(s) to get_offset(s + 1) of a `row_count` by `column_count` matrix.
struct Segments {
  const void* offsets;
  bool is_int64;
  int64_t stride;
  int64_t count;
  int64_t row_count;
  int64_t column_count;

  [[nodiscard]] TORCHLOT_HOST_DEVICE int64_t get_offset(int64_t segment) const {
    return is_int64 ? static_cast<const int64_t*>(offsets)[segment * stride]
                    : static_cast<const int32_t*>(offsets)[segment * stride];
  }

  // Within the data even if the offsets are invalid.
  [[nodiscard]] TORCHLOT_HOST_DEVICE int64_t get_clamped_offset(int64_t segment) const {
    return std::clamp<int64_t>(get_offset(segment), 0, row_count);
  }

  // The distance along the merge path to the segment's first row.
  [[nodiscard]] TORCHLOT_HOST_DEVICE int64_t get_path_distance(int64_t segment) const {
    return get_clamped_offset(segment) - get_clamped_offset(0) + segment;
  }

  // The point at `distance` along the path, clamped to its end. Its segment must be in [low, high].
  [[nodiscard]] TORCHLOT_HOST_DEVICE PathPoint find_path_point(int64_t distance, int64_t low,
                                                               int64_t high) const {
    while (low < high) {
      const int64_t middle = high - ((high - low) / 2);
      if (get_path_distance(middle) <= distance) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return {.segment = low,
            .row = std::min(get_clamped_offset(0) + distance - low, get_clamped_offset(count))};
  }
};

struct SegmentReduceArgs {
  Reduction reduction;
  Segments segments;
  Matrix data;
  Matrix output;  // contiguous
  // Optional output for the backward pass, with the layout of `output`: the tie count for min and
  // max, and the zero cofactor for prod. Floating-point types only.
  Matrix extra;
  // The result for an empty segment. The type of `output` selects one of the two.
  double empty_real;
  int64_t empty_integer;
};

// `data` and `data_grad` have the data's rows. The other matrices have one row per segment.
struct SegmentGradArgs {
  Reduction reduction;
  Segments segments;
  Matrix data;    // unused for sum and mean
  Matrix result;  // unused for sum and mean
  Matrix extra;   // from the forward pass, for min, max and prod
  Matrix result_grad;
  Matrix data_grad;  // contiguous
};

// Calls `body(T{})` for the element type that `type` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Body>
TORCHLOT_HOST_DEVICE auto visit_type(c10::ScalarType type, const Body& body) {
  using enum c10::ScalarType;
  switch (type) {
    case Double:
      return body(double{});
    case Half:
      return body(c10::Half{});
    case BFloat16:
      return body(c10::BFloat16{});
    case Long:
      return body(int64_t{});
    case Int:
      return body(int32_t{});
    case Short:
      return body(int16_t{});
    case Char:
      return body(int8_t{});
    case Byte:
      return body(uint8_t{});
    case Bool:
      return body(bool{});
    default:
      return body(float{});
  }
}

// Stores `value` as a `To`. Returns false if an integer overflows that type.
template <typename To, typename From>
TORCHLOT_HOST_DEVICE bool store_converted(To& destination, From value) {
  destination = static_cast<To>(value);
  if constexpr (std::is_integral_v<From> && std::is_integral_v<To> && !std::is_same_v<To, bool>) {
    return static_cast<From>(destination) == value;
  }
  return true;
}

}  // namespace torchlot
