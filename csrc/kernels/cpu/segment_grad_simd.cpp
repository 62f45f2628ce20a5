#include <array>

#include "csrc/kernels/cpu/segment_simd.h"
#include "csrc/kernels/segment_grad_math.h"

namespace torchlot::cpu {
namespace {

// The maximum number of multi-column rows in one vector.
constexpr int kMaxRowsPerVector = 4;

// Computes the coefficients of a tile's fragments in one flat loop, then makes one pass over its
// rows.
template <Reduction reduction, typename Real>
class TileBackward {
 public:
  TileBackward(const SegmentGradArgs& args, const Tiling& tiling)
      : args_(args), tiling_(tiling), lane_rows_(compute_lane_rows(args.segments.column_count)) {}

  void compute_grads(const Tile& tile) {
    if (tile.get_row_count() == 0) {
      return;
    }
    tiling_.fill_bounds(tile, bounds_.data());
    const int64_t fragment_count =
        std::min(tile.get_fragment_count(), args_.segments.count - tile.begin.segment);
    fill_coefficients(tile, fragment_count);

    const Submatrix region{.row = tile.begin.row,
                           .row_count = tile.get_row_count(),
                           .column = tile.column,
                           .column_count = tile.column_count};
    Real* packed_grads = region.get_packed_pointer<Real>(args_.data_grad);
    Real* grads = packed_grads != nullptr ? packed_grads : grads_.data();
    const Real* values = reads_data(reduction)
                             ? read_region<kCompiledIsa>(args_.data, region, scratch_.data())
                             : scratch_.data();
    if (tile.column_count >= kLanes) {
      store_wide_grads(fragment_count, tile.column_count, values, grads);
    } else if (tile.column_count > 1) {
      store_narrow_grads<false>(fragment_count, tile.column_count, values, grads);
    } else {
      store_narrow_grads<true>(fragment_count, 1, values, grads);
    }
    if (packed_grads == nullptr) {
      write_region<kCompiledIsa>(args_.data_grad, region, grads);
    }
  }

 private:
  // A tile's fragment count plus its row count is its length plus one.
  using Buffer = std::array<Real, kBufferLength + kMaxTileColumns>;

  // Vector loads start up to a few rows before a fragment's coefficients, and overrun their end.
  struct PaddedBuffer {
    static constexpr int kMargin = kMaxRowsPerVector * kLanes;
    alignas(64) std::array<Real, kMargin + std::tuple_size_v<Buffer> + kMargin> padded{};

    Real* data() { return &padded[kMargin]; }
  };

  void fill_coefficients(const Tile& tile, int64_t fragment_count) {
    const Submatrix region{.row = tile.begin.segment,
                           .row_count = fragment_count,
                           .column = tile.column,
                           .column_count = tile.column_count};
    const Real* grads = read_region<kCompiledIsa>(args_.result_grad, region, weights_.data());
    const Real* results = reads_data(reduction)
                              ? read_region<kCompiledIsa>(args_.result, region, references_.data())
                              : grads;
    const Real* extras = reads_extra(reduction)
                             ? read_region<kCompiledIsa>(args_.extra, region, scratch_.data())
                             : grads;
    const Real* lengths =
        reduction == Reduction::kMean ? fill_segment_lengths(tile, fragment_count) : grads;
    const int64_t count = fragment_count * tile.column_count;
    Real* weights = weights_.data();
    Real* references = references_.data();
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) {
      const GradCoefficients<Real> coefficients =
          compute_coefficients<reduction>(grads[i], results[i], extras[i], lengths[i]);
      weights[i] = coefficients.weight;
      if constexpr (reads_data(reduction)) {
        references[i] = coefficients.reference;
      }
    }
  }

  // One length per fragment and column. Only the first and last fragments can be shorter than their
  // segments.
  const Real* fill_segment_lengths(const Tile& tile, int64_t fragment_count) {
    const auto set_length = [&](int64_t fragment, int64_t length) {
      std::fill_n(&scratch_[fragment * tile.column_count], tile.column_count,
                  static_cast<Real>(length));
    };
    if (tile.column_count == 1) {
      for (int64_t fragment = 0; fragment < fragment_count; ++fragment) {
        scratch_[fragment] = static_cast<Real>(bounds_[fragment + 1] - bounds_[fragment]);
      }
    }
    for (int64_t fragment = 0; tile.column_count > 1 && fragment < fragment_count; ++fragment) {
      set_length(fragment, bounds_[fragment + 1] - bounds_[fragment]);
    }
    for (const int64_t fragment : {int64_t{0}, fragment_count - 1}) {
      const int64_t segment = tile.begin.segment + fragment;
      set_length(fragment,
                 args_.segments.get_offset(segment + 1) - args_.segments.get_offset(segment));
    }
    return scratch_.data();
  }

  static C10_ALWAYS_INLINE void store_vector(const Real* weights, const Real* references,
                                             const Real* values, Real* grads,
                                             int64_t count = kLanes) {
    if constexpr (reads_data(reduction)) {
      prefetch_vector(values, kPrefetchBytes);
    }
#pragma omp simd
    for (int64_t lane = 0; lane < count; ++lane) {
      grads[lane] = compute_element_grad<reduction, Real>(
          {.weight = weights[lane], .reference = reads_data(reduction) ? references[lane] : 0},
          reads_data(reduction) ? values[lane] : 0);
    }
  }

  // For a fragment at the end of the tile, where an overrun would write to another tile.
  static C10_ALWAYS_INLINE void store_without_overrun(const Real* weights, const Real* references,
                                                      const Real* values, Real* grads,
                                                      int64_t count, int64_t step) {
    int64_t offset = 0;
    for (; offset + kLanes <= count; offset += step) {
      store_vector(weights, references, values + offset, grads + offset);
    }
    for (; offset < count; offset += step) {
      store_vector(weights, references, values + offset, grads + offset,
                   std::min(count - offset, step));
    }
  }

  [[gnu::noinline]] void store_wide_grads(int64_t fragment_count, int64_t column_count,
                                          const Real* values, Real* grads) {
    for (int64_t fragment = 0; fragment < fragment_count; ++fragment) {
      const Real* weights = weights_.data() + (fragment * column_count);
      const Real* references = references_.data() + (fragment * column_count);
      for (int64_t row = bounds_[fragment], end = bounds_[fragment + 1]; row < end; ++row) {
        for (int64_t first = 0; first < column_count; first += kLanes) {
          const int64_t column = get_vector_start(first, column_count);
          const int64_t offset = (row * column_count) + column;
          store_vector(weights + column, references + column, values + offset, grads + offset);
        }
      }
    }
  }

  // A lane's value when a fragment's coefficients are repeated along a vector. Shifted loads and
  // selects vectorize, and a gather by column does not.
  static C10_ALWAYS_INLINE Real broadcast_coefficient(const Real* coefficients, int64_t lane,
                                                      int64_t column_count, int32_t lane_row) {
    Real selected = coefficients[lane];
    for (int row = 1; row < kMaxRowsPerVector; ++row) {
      const Real shifted = coefficients[lane - (row * column_count)];
      selected = lane_row == row ? shifted : selected;
    }
    return selected;
  }

  // Full vectors are stored, and the next fragment overwrites the excess. A short fragment then
  // costs one store and no branch.
  template <bool is_single_column>
  [[gnu::noinline]] void store_narrow_grads(int64_t fragment_count, int64_t column_count,
                                            const Real* values, Real* grads) {
    const int64_t step =
        is_single_column
            ? kLanes
            : std::min<int64_t>(kLanes / column_count, kMaxRowsPerVector) * column_count;
    const int64_t count = bounds_[fragment_count] * column_count;
    const std::array<int32_t, kLanes> lane_rows = lane_rows_;
    for (int64_t fragment = 0; fragment < fragment_count; ++fragment) {
      const Real* weight = weights_.data() + (fragment * column_count);
      const Real* reference = references_.data() + (fragment * column_count);
      alignas(64) std::array<Real, kLanes> weights;
      alignas(64) std::array<Real, kLanes> references;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        weights[lane] = is_single_column
                            ? *weight
                            : broadcast_coefficient(weight, lane, column_count, lane_rows[lane]);
        if constexpr (reads_data(reduction)) {
          references[lane] = is_single_column ? *reference
                                              : broadcast_coefficient(reference, lane, column_count,
                                                                      lane_rows[lane]);
        }
      }
      int64_t offset = bounds_[fragment] * column_count;
      const int64_t end = bounds_[fragment + 1] * column_count;
      if (end + kLanes <= count) {
        do {
          store_vector(weights.data(), references.data(), values + offset, grads + offset);
          offset += step;
        } while (offset < end);
      } else {
        store_without_overrun(weights.data(), references.data(), values + offset, grads + offset,
                              end - offset, step);
      }
    }
  }

  const SegmentGradArgs& args_;
  const Tiling& tiling_;
  alignas(64) std::array<int32_t, kLanes> lane_rows_;
  alignas(64) std::array<int32_t, kBufferLength + 2> bounds_;
  PaddedBuffer weights_;
  PaddedBuffer references_;
  alignas(64) Buffer grads_;
  alignas(64) Buffer scratch_;
};

}  // namespace

template <Isa isa>
void compute_tile_grads(const SegmentGradArgs& args, const Tiling& tiling, int64_t first_task,
                        int64_t end_task) {
  visit_gradient(args, [&](auto reduction, auto real) {
    TileBackward<reduction(), decltype(real)> backward(args, tiling);
    tiling.for_each_tile(first_task, end_task,
                         [&](const Tile& tile) { backward.compute_grads(tile); });
  });
}

template void compute_tile_grads<kCompiledIsa>(const SegmentGradArgs&, const Tiling&, int64_t,
                                               int64_t);

}  // namespace torchlot::cpu
