// Shared by the kernels for narrow and wide rows: vectors of states, and the writing of results.
//
// The compiler vectorizes the loops over lanes. Declaring a State or a lambda inside one prevents
// that, so their bodies are calls to inlined functions.
#pragma once

#include <array>
#include <cstring>

#include "csrc/kernels/cpu/segment_simd.h"
#include "csrc/kernels/reducers.h"

namespace torchlot::cpu {

// States as a structure of arrays, which is the layout that vectorizes.
template <typename State, int count>
struct StateArrays {
  using A = decltype(State::a);
  using B = std::remove_const_t<decltype(State::b)>;
  using C = std::remove_const_t<decltype(State::c)>;
  alignas(64) std::array<A, count> a;
  alignas(64) std::array<B, count> b;
  alignas(64) std::array<C, count> c;

  [[nodiscard]] C10_ALWAYS_INLINE State get(int64_t i) const {
    State state{.a = a[i]};
    if constexpr (!std::is_empty_v<B>) {
      state.b = b[i];
    }
    if constexpr (!std::is_empty_v<C>) {
      state.c = c[i];
    }
    return state;
  }

  C10_ALWAYS_INLINE void set(int64_t i, State state) {
    a[i] = state.a;
    if constexpr (!std::is_empty_v<B>) {
      b[i] = state.b;
    }
    if constexpr (!std::is_empty_v<C>) {
      c[i] = state.c;
    }
  }
};

template <typename State>
C10_ALWAYS_INLINE State select_state(bool select_x, State x, State y) {
  State state{.a = select_x ? x.a : y.a};
  if constexpr (!std::is_empty_v<decltype(State::b)>) {
    state.b = select_x ? x.b : y.b;
  }
  if constexpr (!std::is_empty_v<decltype(State::c)>) {
    state.c = select_x ? x.c : y.c;
  }
  return state;
}

// The reducer to use within a tile, where row indices start at 0. `append` is `combine` for a state
// and one of later rows, and `widen_state` converts to Reducer::State.
template <typename Reducer>
struct TileLocal : Reducer {
  static C10_ALWAYS_INLINE Reducer::State append(Reducer::State x, Reducer::State later) {
    return Reducer::combine(x, later);
  }
  static C10_ALWAYS_INLINE Reducer::State widen_state(Reducer::State state, int64_t) {
    return state;
  }
};

// A tile is short, so a row index or a count fits in the width of a value.
template <typename V>
struct TileLocal<ArgExtreme<V>> : ArgExtreme<V, SameWidthInt<V>> {
  using State = ArgExtreme<V, SameWidthInt<V>>::State;

  C10_ALWAYS_INLINE explicit TileLocal(Ranking<V> ranking)
      : ArgExtreme<V, SameWidthInt<V>>{ranking} {}

  // The identity wins a tie at the lowest rank, so never append a fragment's first row to it.
  static C10_ALWAYS_INLINE State append(State x, State later) {
    return select_state(later.a > x.a, later, x);
  }
  static C10_ALWAYS_INLINE ArgExtreme<V>::State widen_state(State state, int64_t first_row) {
    const bool has_rows = state.b != TileLocal::identity().b;
    return {.a = state.a, .b = has_rows ? first_row + state.b : ArgExtreme<V>::identity().b};
  }
};

template <typename V>
struct TileLocal<Ties<V>> : Ties<V, SameWidthInt<V>> {
  using Bits = SameWidthInt<V>;
  using State = Ties<V, Bits>::State;

  C10_ALWAYS_INLINE explicit TileLocal(Ranking<V> ranking) : Ties<V, Bits>{ranking} {}

  // Uses masks, since GCC applies jump threading to related selects, which doubles the work.
  static C10_ALWAYS_INLINE State append(State x, State later) {
    return {.a = x.a > later.a ? x.a : later.a,
            .b = (x.b & -Bits{x.a >= later.a}) + (later.b & -Bits{later.a >= x.a})};
  }
  static C10_ALWAYS_INLINE Ties<V>::State widen_state(State state, int64_t) {
    return {.a = state.a, .b = static_cast<double>(static_cast<int32_t>(state.b))};
  }
};

// The number of values that a lane combines before it updates its state. This shortens both the
// dependency chain and the chain of roundings.
inline constexpr int kDepth = 4;

// The distance between consecutive values of one lane.
struct LaneStride {
  int64_t element_count;
  int32_t row_count;
};

// Combines `depth` values, starting `row` rows after `first_row`. If `is_masked`, only the first
// `row_count` rows from `first_row` contribute.
template <int depth, bool is_masked = false, typename Reducer>
C10_ALWAYS_INLINE Reducer::State combine_values(Reducer reducer,
                                                const typename Reducer::Value* values,
                                                LaneStride lane_stride, int32_t first_row,
                                                int32_t row = 0, int32_t row_count = 0) {
  if constexpr (depth == 1) {
    return select_state(!is_masked || row < row_count, reducer.lift(*values, first_row + row),
                        reducer.identity());
  } else {
    constexpr int kHalf = depth / 2;
    return reducer.append(
        combine_values<kHalf, is_masked>(reducer, values, lane_stride, first_row, row, row_count),
        combine_values<kHalf, is_masked>(reducer, values + (kHalf * lane_stride.element_count),
                                         lane_stride, first_row,
                                         row + (kHalf * lane_stride.row_count), row_count));
  }
}

// Finalizes states, and buffers up to `capacity` results until they are written.
template <Isa isa, typename Reducer, int capacity>
class ResultWriter {
 public:
  using State = Reducer::State;
  using Result = Reducer::Result;
  static constexpr bool kHasExtra = requires(State state) { Reducer::get_extra(state); };

  // The destination of a loop's results. It is passed by value, so that stores cannot alias it.
  struct Sink {
    Reducer reducer;
    Result empty;
    Result* results;
    Result* extras;

    // Returns 1 if an integer result overflows, and 0 otherwise.
    // NOLINTNEXTLINE(modernize-use-nodiscard)
    C10_ALWAYS_INLINE int store(int64_t i, State state, double row_count, bool is_empty) const {
      const Result result = reducer.finalize(state, row_count);
      results[i] = is_empty ? empty : result;
      if constexpr (kHasExtra) {
        extras[i] = Reducer::get_extra(state);
      }
      return is_result_in_range<Reducer>(state) ? 0 : 1;
    }
  };

  ResultWriter(Reducer reducer, const SegmentReduceArgs& args) : reducer_(reducer), args_(args) {}

  // Calls `fill(sink)`, which stores the results of `region` and returns the overflow count.
  template <typename Fill>
  C10_ALWAYS_INLINE void emit_results(const Submatrix& region, const Fill& fill) {
    auto* results = region.get_packed_pointer<Result>(args_.output);
    auto* extras = kHasExtra ? region.get_packed_pointer<Result>(args_.extra) : results;
    const bool is_in_place = results != nullptr && extras != nullptr;
    const int overflow_count = fill(Sink{.reducer = reducer_,
                                         .empty = get_empty_result<Result>(args_),
                                         .results = is_in_place ? results : results_.data(),
                                         .extras = is_in_place ? extras : extras_.data()});
    in_range_ = in_range_ && overflow_count == 0;
    if (!is_in_place) {
      write_buffers(region);
    }
  }

  // For `count` empty segments. The first one's results are converted, and the rest are copies.
  void emit_empty_results(int64_t segment, int64_t count) {
    const int64_t column_count = args_.segments.column_count;
    emit_results({.row = segment, .row_count = 1, .column = 0, .column_count = column_count},
                 [&](const Sink sink) {
                   for (int64_t column = 0; column < column_count; ++column) {
                     sink.store(column, Reducer::identity(), 0, true);
                   }
                   return 0;
                 });
    repeat_row(args_.output, segment, count);
    if constexpr (kHasExtra) {
      repeat_row(args_.extra, segment, count);
    }
  }

  [[nodiscard]] bool is_in_range() const { return in_range_; }

 private:
  void repeat_row(const Matrix& matrix, int64_t row, int64_t count) const {
    const int64_t bytes = args_.segments.column_count * c10::elementSize(matrix.type);
    char* first = static_cast<char*>(matrix.data) + (row * bytes);
    for (int64_t copied_count = 1; copied_count < count; copied_count *= 2) {
      std::memcpy(first + (copied_count * bytes), first,
                  std::min(copied_count, count - copied_count) * bytes);
    }
  }

  [[gnu::noinline]] void write_buffers(const Submatrix& region) {
    in_range_ = write_region<isa>(args_.output, region, results_.data()) && in_range_;
    if constexpr (kHasExtra) {
      write_region<isa>(args_.extra, region, extras_.data());
    }
  }

  Reducer reducer_;
  const SegmentReduceArgs& args_;
  bool in_range_ = true;
  alignas(64) std::array<Result, capacity> results_;
  alignas(64) std::array<Result, kHasExtra ? capacity : 1> extras_;
};

// Returns false if an integer result overflows its type. Without `isa` in the mangled name, the
// linker would use the portable code for every instruction set, although each has its own
// TileReducer.
template <Isa isa, template <typename> typename TileReducer>
bool reduce_each_tile(const SegmentReduceArgs& args, const Tiling& tiling, const Carries& carries,
                      int64_t first_task, int64_t end_task) {
  bool in_range = true;
  visit_reducer(args, [&]<typename Reducer>(Reducer reducer) {
    TileReducer<Reducer> tile_reducer(reducer, args, tiling, carries);
    tiling.for_each_tile(first_task, end_task,
                         [&](const Tile& tile) { tile_reducer.reduce(tile); });
    in_range = tile_reducer.is_in_range();
  });
  return in_range;
}

}  // namespace torchlot::cpu
