// Gram matrices, and the squared norm and error bounds that follow from them, for every backend.
//
// |sum_t l_t r_t^T|^2 = sum_{t,s} (l_t . l_s)(r_t . r_s). The terms can cancel, so rounding errors
// scale with sums over the row norms |l_t| and |r_t|, not with the result.
#pragma once

#include <algorithm>
#include <cmath>
#include <span>

#include "csrc/elementary.h"
#include "csrc/kernels/factor.h"

namespace torchlot {

// One chunk of the columns of one example's matrix.
struct GramChunk {
  const float* values;
  int64_t row_stride;
  int64_t rows;
  int64_t columns;
  float* gram;

  // Only the lower triangle is computed.
  TORCHLOT_HOST_DEVICE void store(int64_t t, int64_t s, float entry) const {
    if (s <= t && t < rows) {
      gram[(t * rows) + s] = entry;
      gram[(s * rows) + t] = entry;
    }
  }
};

// BLAS libraries do not specify their summation order. In a long sum a large term absorbs the small
// ones, and the norm is underestimated. This CPU kernel keeps every partial sum short.
struct Grams {
  static constexpr int64_t kChunk = 512;

  const float* values;  // [examples, rows, columns], with each row contiguous
  int64_t example_stride;
  int64_t row_stride;
  int64_t examples;
  int64_t rows;
  int64_t columns;
  float* grams;  // [chunks, examples, rows, rows], for the caller to sum over the chunks

  static constexpr int64_t count_chunks(int64_t columns) { return ceil_div(columns, kChunk); }

  // The maximum number of roundings that a term goes through. The kernel has eight or more lanes,
  // which it then reduces.
  static constexpr int64_t count_roundings(int64_t columns) {
    return std::min(columns, 18 + (std::min(columns, kChunk) / 10)) + count_chunks(columns);
  }

  [[nodiscard]] TORCHLOT_HOST_DEVICE int64_t count_tasks() const {
    return count_chunks(columns) * examples;
  }

  [[nodiscard]] TORCHLOT_HOST_DEVICE GramChunk get_chunk(int64_t task) const {
    const int64_t first = task / examples * kChunk;
    return {.values = values + (task % examples * example_stride) + first,
            .row_stride = row_stride,
            .rows = rows,
            .columns = std::min(columns - first, int64_t{kChunk}),
            .gram = grams + (task * rows * rows)};
  }
};

struct NormParts {
  double squares;
  double error;           // bounds the amount by which `squares` is too small
  double rounding_bound;  // bounds the squared norm of the error from rounding the scaled factor

  static TORCHLOT_HOST_DEVICE NormParts combine(NormParts x, NormParts y) {
    return {.squares = x.squares + y.squares,
            .error = x.error + y.error,
            .rounding_bound = x.rounding_bound + y.rounding_bound};
  }
};

struct SideCoefficients {
  double error;
  double rounding_bound;
};

// The coefficients of the sums over t and s that make up the bounds in NormParts.
struct GramBounds {
  double norm_products;    // of |l_t||r_t||l_s||r_s|, in `error`
  double underflow;        // of (|l_t| + |r_t| + 1)(|l_s| + |r_s| + 1), in `error`
  SideCoefficients left;   // of |l_t||l_s||r_t . r_s|
  SideCoefficients right;  // of |r_t||r_s||l_t . l_s|
};

// Norms from Gram matrices in memory.
struct GramNorms {
  bool is_double;    // always true on a GPU
  const void* left;  // [examples, rows, rows]
  const void* right;
  int64_t examples;
  int64_t rows;
  GramBounds bounds;
  NormParts* totals;  // added to
};

struct FactorPair {
  Factor left;
  Factor right;
  GramBounds bounds;
};

// Norms of many parameters on a GPU, from Gram matrices that are never stored.
struct FusedGramNorms {
  static constexpr int64_t kFloatSumLength = 32;

  std::span<const FactorPair> pairs;  // all float32 or all bfloat16, with contiguous rows
  int64_t examples;
  NormParts* totals;  // added to

  // Tensor cores sum a whole chunk of bfloat16. They may truncate, which counts as two roundings.
  static constexpr int64_t count_roundings(c10::ScalarType type, int64_t columns) {
    const int64_t length = std::min(columns, Grams::kChunk);
    const int64_t chunk_count = Grams::count_chunks(columns);
    return type == c10::ScalarType::Float
               ? std::min(length, kFloatSumLength) + ceil_div(length, kFloatSumLength) + chunk_count
               : 2 * (length + chunk_count);
  }
};

// |l_t| and |r_t|.
struct RowNorms {
  double left;
  double right;
};

template <typename T>
TORCHLOT_HOST_DEVICE RowNorms get_row_norms(const T* left, const T* right, int64_t rows,
                                            int64_t row) {
  return {.left = std::sqrt(double{left[row * (rows + 1)]}),
          .right = std::sqrt(double{right[row * (rows + 1)]})};
}

// The sums over t, for one s.
struct GramColumn {
  double squares = 0;
  double norm_products = 0;
  double norm_sums = 0;
  double by_left = 0;
  double by_right = 0;

  TORCHLOT_HOST_DEVICE void add(double left, double right, RowNorms t) {
    squares += left * right;
    norm_products += t.left * t.right;
    norm_sums += t.left + t.right + 1;
    by_left += t.left * std::abs(right);
    by_right += t.right * std::abs(left);
  }

  TORCHLOT_HOST_DEVICE void add_to(NormParts& parts, RowNorms s, const GramBounds& bounds) const {
    const double left = s.left * by_left;
    const double right = s.right * by_right;
    parts.squares += squares;
    parts.error += (bounds.norm_products * s.left * s.right * norm_products) +
                   (bounds.underflow * (s.left + s.right + 1) * norm_sums) +
                   (bounds.left.error * left) + (bounds.right.error * right);
    parts.rounding_bound +=
        (bounds.left.rounding_bound * left) + (bounds.right.rounding_bound * right);
  }
};

}  // namespace torchlot
