// Rows narrower than a vector are read as one flat array, with several complete rows per vector.
// Each fragment is first reduced to one vector. The rows of those vectors are then folded for a
// group of fragments at once, which avoids horizontal operations within a register.
#include <bit>

#include "csrc/kernels/cpu/segment_lanes.h"

namespace torchlot::cpu {
namespace {

constexpr int kGroupSize = kLanes;
// A fragment is read in full steps, which may overrun its end by this many elements.
constexpr int kOverreadLength = kDepth * kLanes;

// Memory to prefetch, at the rate at which the tile's rows are processed.
struct PrefetchRange {
  const char* start;
  int64_t offset;
  int64_t row_bytes;
};

template <typename Reducer>
class NarrowReducer {
 public:
  using Value = Reducer::Value;
  using Local = TileLocal<Reducer>;
  using State = Local::State;
  // Folding reads, and packing writes, one vector past the last fragment's.
  using GroupStates = StateArrays<State, (kGroupSize + 1) * kLanes>;

  NarrowReducer(Reducer reducer, const SegmentReduceArgs& args, const Tiling& tiling,
                const Carries& carries)
      : local_{reducer}, args_(args), tiling_(tiling), carries_(carries), results_(reducer, args) {
    // Rows that are not adjacent in memory are faster to process one column at a time.
    const int64_t column_count = args.segments.column_count;
    width_ = Submatrix{.column_count = column_count}.is_single_range(args.data) ? column_count : 1;
    lane_stride_.row_count = static_cast<int32_t>(std::bit_floor<uint64_t>(kLanes / width_));
    lane_stride_.element_count = lane_stride_.row_count * width_;
    lane_rows_ = compute_lane_rows(width_);
  }

  [[nodiscard]] bool is_in_range() const { return results_.is_in_range(); }

  void reduce(const Tile& tile) {
    tile_ = tile;
    first_complete_ = carries_.record_first_fragment(tiling_.segments, tile);
    if (tile.get_row_count() == 0) {
      reduce_empty_tile();
      return;
    }
    tiling_.fill_bounds(tile, bounds_.data());
    // Pad the last group with empty fragments.
    std::fill_n(&bounds_[tile.get_fragment_count()], kGroupSize,
                static_cast<int32_t>(tile.get_row_count()));
    for (int64_t column = 0; column < tile.column_count; column += width_) {
      reduce_columns(column);
    }
  }

 private:
  // In logsumexp, each unused lane of a step costs an exponential.
  static constexpr int kSingleColumnDepth = std::is_same_v<Reducer, LogSumExp<Value>> ? 2 : kDepth;

  // A state with no more precision than the result accumulates at most kBlockSteps steps
  // sequentially. Such blocks are combined pairwise, so rounding errors grow with the logarithm of
  // the length.
  static constexpr bool kIsPairwise =
      std::is_floating_point_v<Value> && std::is_same_v<decltype(State::a), Value>;
  static constexpr int kBlockSteps = 8;
  static constexpr int kLevels = std::bit_width(uint64_t{kMaxTileLength / kBlockSteps});

  void reduce_empty_tile() {
    for (void* carry_states : {carries_.heads, carries_.tails}) {
      std::fill_n(carries_.get_states<typename Reducer::State>(carry_states, tile_.index, 0),
                  tile_.column_count, Reducer::identity());
    }
    if (const int64_t count = tile_.get_fragment_count() - 1 - first_complete_; count > 0) {
      results_.emit_empty_results(tile_.begin.segment + first_complete_, count);
    }
  }

  void reduce_columns(int64_t column) {
    const Value* values = read_columns(column);
    // Longer steps waste lanes on short fragments, and avoid branch mispredictions on long ones.
    const bool is_long =
        tile_.get_row_count() >= 2 * tile_.get_fragment_count() * lane_stride_.row_count;
    for (int64_t first = 0; first < tile_.get_fragment_count(); first += kGroupSize) {
      if (!is_long) {
        reduce_fragments<1>(values, first);
      } else if (width_ == 1) {
        reduce_fragments<kSingleColumnDepth>(values, first);
      } else {
        reduce_fragments<kDepth>(values, first);
      }
      width_ == 1 ? fold_single_columns(first) : fold_rows(first);
      emit_results(first, column);
    }
  }

  const Value* read_columns(int64_t column) {
    const Submatrix region{.row = tile_.begin.row,
                           .row_count = tile_.get_row_count(),
                           .column = column,
                           .column_count = width_};
    Submatrix overread = region;
    overread.row_count += kOverreadLength;
    if (const Value* values = overread.get_packed_pointer<Value>(args_.data);
        values != nullptr && overread.row + overread.row_count <= args_.segments.row_count) {
      prefetch_ = {.start = reinterpret_cast<const char*>(values),
                   .offset = kPrefetchBytes,
                   .row_bytes = width_ * int64_t{sizeof(Value)}};
      return values;
    }
    copy_region<kCompiledIsa>(args_.data, region, values_.data());
    std::fill_n(&values_[region.row_count * width_], kOverreadLength, 0);
    // Each copied column prefetches its share of the next tile.
    const auto bytes = static_cast<int64_t>(c10::elementSize(args_.data.type));
    prefetch_ = {
        .start = static_cast<const char*>(args_.data.data),
        .offset = (args_.data.get_index(tile_.end.row, 0) + (column * region.row_count)) * bytes,
        .row_bytes = width_ * bytes};
    return values_.data();
  }

  // Reduces a tile in steps of `depth` vectors. Stores cannot alias it, as it is a local value.
  template <int depth>
  struct StepReducer {
    Local local;
    LaneStride lane_stride;
    const Value* tile_values;
    int64_t width;
    PrefetchRange prefetch;
    std::array<int32_t, kLanes> lane_rows;

    [[nodiscard]] int32_t get_step_length() const { return depth * lane_stride.row_count; }

    [[nodiscard]] const Value* prefetch_step(int32_t row) const {
      for (size_t line = 0; line < sizeof(Value) * depth * kLanes; line += 64) {
        __builtin_prefetch(prefetch.start + prefetch.offset + (row * prefetch.row_bytes) + line);
      }
      return tile_values + (row * width);
    }

    // Initializes the vector of `states` at `offset` from at most one step of rows.
    void initialize_state(auto& states, int offset, int32_t row, int32_t row_count) const {
      const Value* values = prefetch_step(row);
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        states.set(offset + lane, combine_values<depth, true>(local, values + lane, lane_stride,
                                                              row, lane_rows[lane], row_count));
      }
    }

    // Accumulates full steps into that vector.
    void add_steps(auto& states, int offset, int32_t row, int32_t end) const {
      for (; row < end; row += get_step_length()) {
        const Value* values = prefetch_step(row);
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane) {
          states.set(offset + lane,
                     local.append(states.get(offset + lane),
                                  combine_values<depth>(local, values + lane, lane_stride, row,
                                                        lane_rows[lane])));
        }
      }
    }

    // Accumulates full blocks into that vector.
    [[gnu::flatten, gnu::noinline]] void add_blocks(GroupStates& states, int offset, int32_t row,
                                                    int32_t end) const {
      const StepReducer self = *this;
      const int32_t block = kBlockSteps * get_step_length();
      // As in a binary counter, a block that completes a pair is merged immediately.
      StateArrays<State, kLevels * kLanes> stack;
      int top = 0;
      for (uint32_t block_index = 0; row < end; row += block, top += kLanes, ++block_index) {
        self.initialize_state(stack, top, row, get_step_length());
        self.add_steps(stack, top, row + get_step_length(), row + block);
        for (int merge_count = std::countr_one(block_index); merge_count > 0;
             --merge_count, top -= kLanes) {
          append(stack, top - kLanes, stack, top);
        }
      }
      for (; top > kLanes; top -= kLanes) {
        append(stack, top - (2 * kLanes), stack, top - kLanes);
      }
      append(states, offset, stack, 0);
    }

    static void append(auto& states, int offset, const auto& later, int from) {
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        states.set(offset + lane, Local::append(states.get(offset + lane), later.get(from + lane)));
      }
    }
  };

  // Reduces each fragment of the group to one vector of `lane_states_`.
  template <int depth>
  [[gnu::flatten, gnu::noinline]] void reduce_fragments(const Value* values, int64_t first) {
    const StepReducer<depth> step_reducer{.local = local_,
                                          .lane_stride = lane_stride_,
                                          .tile_values = values,
                                          .width = width_,
                                          .prefetch = prefetch_,
                                          .lane_rows = lane_rows_};
    const int32_t step = step_reducer.get_step_length();
    for (int fragment = 0; fragment < kGroupSize; ++fragment) {
      const int32_t begin = bounds_[first + fragment];
      const int32_t end = bounds_[first + fragment + 1];
      // The remainder rows come first, so a fragment of at most one step needs no loop.
      const int32_t row = begin + std::min(end - begin, ((end - begin - 1) & (step - 1)) + 1);
      const int32_t blocked_row_count = kIsPairwise ? (end - row) & -(kBlockSteps * step) : 0;
      const int offset = fragment * kLanes;
      step_reducer.initialize_state(lane_states_, offset, begin, row - begin);
      step_reducer.add_steps(lane_states_, offset, row, end - blocked_row_count);
      if constexpr (kIsPairwise) {
        if (blocked_row_count > 0) {
          StepReducer<depth>{step_reducer}.add_blocks(lane_states_, offset, end - blocked_row_count,
                                                      end);
        }
      }
    }
  }

  // Both folds write one state to `packed_states_`, and its length to `row_counts_`, for each
  // fragment and column of the group.
  [[gnu::flatten, gnu::noinline]] void fold_single_columns(int64_t first) {
    fold_pairs<kGroupSize * kLanes>(lane_states_);
#pragma omp simd
    for (int fragment = 0; fragment < kGroupSize; ++fragment) {
      row_counts_[fragment] = bounds_[first + fragment + 1] - bounds_[first + fragment];
    }
  }

  template <int count, typename States>
  void fold_pairs(const States& states) {
    const auto combine_pairs = [&](auto& pair_states) {
#pragma omp simd
      for (int64_t i = 0; i < count / 2; ++i) {
        pair_states.set(i, Local::combine(states.get(2 * i), states.get((2 * i) + 1)));
      }
    };
    if constexpr (count == 2 * kGroupSize) {
      combine_pairs(packed_states_);
    } else {
      StateArrays<State, count / 2> pair_states;
      combine_pairs(pair_states);
      fold_pairs<count / 2>(pair_states);
    }
  }

  [[gnu::flatten, gnu::noinline]] void fold_rows(int64_t first) {
    const int64_t width = width_;
    for (int64_t half = lane_stride_.element_count / 2; half >= width; half /= 2) {
#pragma omp simd
      for (int64_t i = 0; i < int64_t{kGroupSize} * kLanes; ++i) {
        lane_states_.set(i, Local::combine(lane_states_.get(i), lane_states_.get(i + half)));
      }
    }
    // Full vectors are stored, and the next fragment overwrites the excess.
    for (int64_t fragment = 0; fragment < kGroupSize; ++fragment) {
      const int32_t row_count = bounds_[first + fragment + 1] - bounds_[first + fragment];
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        packed_states_.set((fragment * width) + lane, lane_states_.get((fragment * kLanes) + lane));
        row_counts_[(fragment * width) + lane] = row_count;
      }
    }
  }

  // Stores the tile's first and last fragments as carries, and finalizes the others.
  [[gnu::flatten, gnu::noinline]] void emit_results(int64_t first, int64_t column) {
    const int64_t last = tile_.get_fragment_count() - 1;
    if (first == 0) {
      store_carry(carries_.heads, 0, column);
    }
    if (last < first + kGroupSize) {
      store_carry(carries_.tails, last - first, column);
    }
    const int64_t begin = std::max(first, first_complete_);
    const Submatrix region{.row = tile_.begin.segment + begin,
                           .row_count = std::min(first + kGroupSize, last) - begin,
                           .column = column,
                           .column_count = width_};
    const int64_t skipped = (begin - first) * width_;
    const int64_t count = region.row_count * width_;
    const int64_t first_row = tile_.begin.row;
    results_.emit_results(region, [&](const auto sink) {
      int overflow_count = 0;
#pragma omp simd reduction(+ : overflow_count)
      for (int64_t i = 0; i < count; ++i) {
        overflow_count +=
            sink.store(i, Local::widen_state(packed_states_.get(skipped + i), first_row),
                       row_counts_[skipped + i], row_counts_[skipped + i] == 0);
      }
      return overflow_count;
    });
  }

  [[gnu::noinline]] void store_carry(void* carry_states, int64_t fragment, int64_t column) const {
    auto* carried = carries_.get_states<typename Reducer::State>(carry_states, tile_.index, column);
    for (int64_t i = 0; i < width_; ++i) {
      carried[i] = Local::widen_state(packed_states_.get((fragment * width_) + i), tile_.begin.row);
    }
  }

  Local local_;
  const SegmentReduceArgs& args_;
  const Tiling& tiling_;
  const Carries& carries_;
  int64_t width_;             // the number of columns processed at a time
  LaneStride lane_stride_{};  // from one vector to the next
  Tile tile_{};
  int64_t first_complete_ = 0;
  PrefetchRange prefetch_{};
  ResultWriter<kCompiledIsa, Reducer, kGroupSize * kLanes> results_;
  GroupStates lane_states_{};
  GroupStates packed_states_{};
  alignas(64) std::array<int32_t, kLanes> lane_rows_;
  alignas(64) std::array<int32_t, (kGroupSize + 1) * kLanes> row_counts_;
  alignas(64) std::array<int32_t, kMaxTileLength + 1 + kGroupSize> bounds_;
  alignas(64) std::array<Value, kMaxTileLength + kOverreadLength> values_;
};

}  // namespace

template <Isa isa>
bool reduce_narrow_tiles(const SegmentReduceArgs& args, const Tiling& tiling,
                         const Carries& carries, int64_t first_task, int64_t end_task) {
  return reduce_each_tile<isa, NarrowReducer>(args, tiling, carries, first_task, end_task);
}

template bool reduce_narrow_tiles<kCompiledIsa>(const SegmentReduceArgs&, const Tiling&,
                                                const Carries&, int64_t, int64_t);

}  // namespace torchlot::cpu
