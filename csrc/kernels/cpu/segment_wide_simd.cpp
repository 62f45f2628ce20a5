// Rows at least one vector wide are read in memory order, with the lanes along the columns.
#include "csrc/kernels/cpu/segment_lanes.h"

namespace torchlot::cpu {
namespace {

template <typename Reducer>
class WideReducer {
 public:
  using Value = Reducer::Value;
  using Local = TileLocal<Reducer>;
  using States = StateArrays<typename Local::State, kMaxTileColumns>;

  WideReducer(Reducer reducer, const SegmentReduceArgs& args, const Tiling& tiling,
              const Carries& carries)
      : local_{reducer}, args_(args), tiling_(tiling), carries_(carries), results_(reducer, args) {}

  [[nodiscard]] bool is_in_range() const { return results_.is_in_range(); }

  [[gnu::flatten]] void reduce(const Tile& tile) {
    tiling_.fill_bounds(tile, bounds_.data());
    const int64_t first_complete = carries_.record_first_fragment(tiling_.segments, tile);
    const int64_t last = tile.get_fragment_count() - 1;
    window_ = {};
    States states;
    for (int64_t fragment = 0; fragment <= last; ++fragment) {
      int32_t row = bounds_[fragment];
      const int32_t end = bounds_[fragment + 1];
      if (row == end) {
        clear_states(tile, states);
      } else {
        add_rows<1, true>(tile, row++, states);
      }
      for (; row + kDepth <= end; row += kDepth) {
        add_rows<kDepth>(tile, row, states);
      }
      for (; row < end; ++row) {
        add_rows<1>(tile, row, states);
      }
      if (fragment < first_complete || fragment == last) {
        store_carry(tile, fragment == last ? carries_.tails : carries_.heads, states);
      } else {
        finalize_fragment(tile, fragment, states);
      }
    }
  }

 private:
  // The tile's rows that are currently readable as Values.
  struct Window {
    const Value* values;
    int32_t begin;
    int32_t end;
    int64_t stride;
    int64_t prefetch_bytes;
  };

  [[gnu::noinline]] void move_window(const Tile& tile, int32_t row) {
    Submatrix region{.row = tile.begin.row + row,
                     .row_count = 1,
                     .column = tile.column,
                     .column_count = tile.column_count};
    const auto row_count = static_cast<int32_t>(tile.get_row_count());
    if (const Value* values = region.get_packed_pointer<Value>(args_.data)) {
      const int64_t prefetch_row_count =
          std::max<int64_t>(kDepth, kPrefetchBytes / sizeof(Value) / tile.column_count);
      window_ = {
          .values = values,
          .begin = row,
          .end = row_count,
          .stride = args_.data.row_stride,
          .prefetch_bytes = prefetch_row_count * args_.data.row_stride * int64_t{sizeof(Value)}};
      return;
    }
    region.row_count = std::min<int64_t>(std::ssize(values_) / tile.column_count, row_count - row);
    copy_region<kCompiledIsa>(args_.data, region, values_.data());
    window_ = {.values = values_.data(),
               .begin = row,
               .end = static_cast<int32_t>(row + region.row_count),
               .stride = tile.column_count,
               .prefetch_bytes = 0};
  }

  static void clear_states(const Tile& tile, States& states) {
    for (int64_t first = 0; first < tile.column_count; first += kLanes) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        states.set(first + lane, Local::identity());
      }
    }
  }

  template <int depth, bool is_first = false>
  void add_rows(const Tile& tile, int32_t row, States& states) {
    if (row + depth > window_.end) {
      move_window(tile, row);
    }
    const Local local = local_;
    const LaneStride lane_stride{.element_count = window_.stride, .row_count = 1};
    const Value* row_values = window_.values + ((row - window_.begin) * lane_stride.element_count);
    const int64_t prefetch_bytes = window_.prefetch_bytes;
    // Prefetches are fastest in address order.
    const bool is_packed = lane_stride.element_count == tile.column_count;
    for (int64_t first = 0, column_count = tile.column_count; first < column_count;
         first += kLanes) {
      const Value* values = row_values + get_vector_start(first, column_count);
      for (int i = 0; i < depth; ++i) {
        prefetch_vector(is_packed ? row_values + (first * depth) + (i * kLanes)
                                  : values + (i * lane_stride.element_count),
                        prefetch_bytes);
      }
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        if constexpr (is_first) {
          states.set(first + lane, combine_values<depth>(local, values + lane, lane_stride, row));
        } else {
          states.set(first + lane,
                     local.append(states.get(first + lane),
                                  combine_values<depth>(local, values + lane, lane_stride, row)));
        }
      }
    }
  }

  void store_carry(const Tile& tile, void* carry_states, const States& states) const {
    auto* carried =
        carries_.get_states<typename Reducer::State>(carry_states, tile.index, tile.column);
    for (int64_t first = 0; first < tile.column_count; first += kLanes) {
      for (int lane = 0; lane < kLanes; ++lane) {
        carried[get_vector_start(first, tile.column_count) + lane] =
            Local::widen_state(states.get(first + lane), tile.begin.row);
      }
    }
  }

  void finalize_fragment(const Tile& tile, int64_t fragment, const States& states) {
    const int32_t row_count = bounds_[fragment + 1] - bounds_[fragment];
    const int64_t column_count = tile.column_count;
    const int64_t first_row = tile.begin.row;
    results_.emit_results(
        {.row = tile.begin.segment + fragment,
         .row_count = 1,
         .column = tile.column,
         .column_count = column_count},
        [&](const auto sink) {
          int overflow_count = 0;
          for (int64_t first = 0; first < column_count; first += kLanes) {
            const int64_t start = get_vector_start(first, column_count);
#pragma omp simd reduction(+ : overflow_count)
            for (int lane = 0; lane < kLanes; ++lane) {
              overflow_count +=
                  sink.store(start + lane, Local::widen_state(states.get(first + lane), first_row),
                             row_count, row_count == 0);
            }
          }
          return overflow_count;
        });
  }

  Local local_;
  const SegmentReduceArgs& args_;
  const Tiling& tiling_;
  const Carries& carries_;
  Window window_{};
  ResultWriter<kCompiledIsa, Reducer, kMaxTileColumns> results_;
  alignas(64) std::array<int32_t, kMinTileLength + 2> bounds_;
  alignas(64) std::array<Value, kDepth * kMaxTileColumns> values_;
};

}  // namespace

template <Isa isa>
bool reduce_wide_tiles(const SegmentReduceArgs& args, const Tiling& tiling, const Carries& carries,
                       int64_t first_task, int64_t end_task) {
  return reduce_each_tile<isa, WideReducer>(args, tiling, carries, first_task, end_task);
}

template bool reduce_wide_tiles<kCompiledIsa>(const SegmentReduceArgs&, const Tiling&,
                                              const Carries&, int64_t, int64_t);

}  // namespace torchlot::cpu
