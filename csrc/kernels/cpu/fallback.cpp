// One example's gradient of a matrix, in float64: once for its norm, and again for the sum.
#include <ATen/Parallel.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <ranges>

#include "csrc/kernels/cpu/kernels.h"
#include "csrc/kernels/reducers.h"

namespace torchlot::cpu {
namespace {

// A tile of one example's gradient, small enough for the L1 cache.
class FallbackTile {
 public:
  static constexpr int64_t kRows = 16;
  static constexpr int64_t kColumns = 128;

  static int64_t count_tiles(const FactoredGrads& matrix) {
    return ceil_div(matrix.left.columns, kRows) * ceil_div(matrix.right.columns, kColumns);
  }

  // Not inlined, so that both callers get identical values.
  [[gnu::noinline]] FallbackTile(const FactoredGrads& matrix, int64_t example, int64_t index)
      : top_(index / ceil_div(matrix.right.columns, kColumns) * kRows),
        left_(index % ceil_div(matrix.right.columns, kColumns) * kColumns),
        height_(std::min(kRows, matrix.left.columns - top_)),
        width_(std::min(kColumns, matrix.right.columns - left_)) {
    for (int64_t t = 0; t < matrix.left.rows; ++t) {
      const Row coefficients = load_row(matrix.left, example, t, top_, height_);
      const Row values = load_row(matrix.right, example, t, left_, width_);
      for (int64_t row = 0; row < height_; ++row) {
        add_to_row(row, coefficients[row], values);
      }
    }
    for (int64_t t = 0; t < matrix.values.rows; ++t) {
      const int64_t row = matrix.row_indices[(example * matrix.values.rows) + t] - top_;
      if (row >= 0 && row < height_) {
        add_to_row(row, 1, load_row(matrix.values, example, t, left_, width_));
      }
    }
  }

  // Calls `body(row, column, value)`, with indices into the whole matrix.
  template <typename Body>
  void for_each_entry(const Body& body) const {
    for (int64_t row = 0; row < height_; ++row) {
      for (int64_t column = 0; column < width_; ++column) {
        body(top_ + row, left_ + column, entries_[row][column]);
      }
    }
  }

 private:
  using Row = std::array<double, kColumns>;

  static Row load_row(const Factor& factor, int64_t example, int64_t row, int64_t first,
                      int64_t count) {
    Row values;
    visit_floats(factor.type, factor.data, [&](const auto* data) {
      for (int64_t i = 0; i < count; ++i) {
        values[i] = data[factor.get_offset(example, row, first + i)];
      }
    });
    return values;
  }

  void add_to_row(int64_t row, double coefficient, const Row& values) {
    for (int64_t column = 0; column < width_; ++column) {
      entries_[row][column] += coefficient * values[column];
    }
  }

  int64_t top_;
  int64_t left_;
  int64_t height_;
  int64_t width_;
  std::array<Row, kRows> entries_{};
};

auto get_fallback_examples(const FallbackSet& fallback) {
  return std::views::iota(int64_t{0}, *fallback.has_fallback != 0 ? fallback.examples : 0) |
         std::views::filter([&fallback](int64_t example) { return fallback.contains(example); });
}

}  // namespace

// A slot takes the same tiles for any number of threads.
void add_fallback_norms(Workspace&, const FallbackGrads& job, FallbackNorms norms) {
  using Reducer = Norm<double>;
  for (const int64_t example : get_fallback_examples(job.fallback)) {
    at::parallel_for(0, norms.slots, 1, [&](int64_t begin, int64_t end) {
      for (int64_t slot = begin; slot < end; ++slot) {
        double& norm = norms.values[(example * norms.slots) + slot];
        for (const FactoredGrads& matrix : job.matrices) {
          for (int64_t index = slot;
               std::isfinite(norm) && index < FallbackTile::count_tiles(matrix);
               index += norms.slots) {
            auto state = Reducer::lift(norm, 0);
            FallbackTile(matrix, example, index).for_each_entry([&](auto, auto, double value) {
              state = Reducer::combine(state, Reducer::lift(value, 0));
            });
            norm = Reducer::finalize(state, 0);
          }
        }
      }
    });
  }
}

void add_fallback_grads(Workspace&, const FallbackGrads& job, const double* factors) {
  for (const int64_t example : get_fallback_examples(job.fallback)) {
    for (const FactoredGrads& matrix : job.matrices) {
      const int64_t tile_count = factors[example] != 0 ? FallbackTile::count_tiles(matrix) : 0;
      at::parallel_for(0, tile_count, 1, [&](int64_t begin, int64_t end) {
        for (int64_t index = begin; index < end; ++index) {
          FallbackTile(matrix, example, index)
              .for_each_entry([&](auto row, auto column, auto value) {
                matrix.add_to_sum(row, column, factors[example] * value);
              });
        }
      });
    }
  }
}

}  // namespace torchlot::cpu
