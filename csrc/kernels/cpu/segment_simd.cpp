#include "csrc/kernels/cpu/segment_simd.h"

#include "csrc/kernels/cpu/segment_lanes.h"

namespace torchlot::cpu {
namespace {

// Combines the states of the segment that ends in tile `index` and began in an earlier one.
// `region` is its location in the result.
template <typename Reducer>
void combine_segment_carries(const Tiling& tiling, const Carries& carries, int64_t index,
                             const Submatrix& region,
                             ResultWriter<kCompiledIsa, Reducer, kMaxTileColumns>& results) {
  using State = Reducer::State;
  const Segments& segments = tiling.segments;
  const int64_t first_tile = segments.get_path_distance(region.row) / tiling.length;
  // Pairwise, so that rounding errors grow with the logarithm of the length.
  for (int64_t distance = 1; first_tile + distance < index; distance *= 2) {
    for (int64_t tile = first_tile; tile + distance < index; tile += 2 * distance) {
      auto* target = carries.get_states<State>(carries.tails, tile, region.column);
      const auto* source = carries.get_states<State>(carries.tails, tile + distance, region.column);
      for (int64_t column = 0; column < region.column_count; ++column) {
        target[column] = Reducer::combine(target[column], source[column]);
      }
    }
  }
  const auto row_count =
      static_cast<double>(segments.get_offset(region.row + 1) - segments.get_offset(region.row));
  const auto* tails = carries.get_states<State>(carries.tails, first_tile, region.column);
  const auto* heads = carries.get_states<State>(carries.heads, index, region.column);
  results.emit_results(region, [&](const auto sink) {
    int overflow_count = 0;
    for (int64_t column = 0; column < region.column_count; ++column) {
      overflow_count +=
          sink.store(column, Reducer::combine(tails[column], heads[column]), row_count, false);
    }
    return overflow_count;
  });
}

template <typename Offset>
bool is_sorted(const Offset* offsets, int64_t stride, int64_t count) {
  int64_t descent_count = 0;
  for (int64_t i = 0; i < count; ++i) {
    descent_count += offsets[(i + 1) * stride] < offsets[i * stride] ? 1 : 0;
  }
  return descent_count == 0;
}

}  // namespace

template <Isa isa>
bool combine_carries(const SegmentReduceArgs& args, const Tiling& tiling, const Carries& carries,
                     int64_t first_task, int64_t end_task) {
  bool in_range = true;
  visit_reducer(args, [&]<typename Reducer>(Reducer reducer) {
    ResultWriter<isa, Reducer, kMaxTileColumns> results(reducer, args);
    for (int64_t task = first_task; task < end_task; ++task) {
      const int64_t index = task / tiling.column_block_count;
      const int64_t block = task % tiling.column_block_count;
      const Submatrix region{
          .row = carries.ending_segments[index],
          .row_count = 1,
          .column = tiling.get_first_column(block),
          .column_count = tiling.get_first_column(block + 1) - tiling.get_first_column(block)};
      if (region.row >= 0) {
        combine_segment_carries(tiling, carries, index, region, results);
      }
    }
    in_range = results.is_in_range();
  });
  return in_range;
}

template <Isa isa>
bool are_offsets_sorted(const Segments& segments, int64_t first, int64_t last) {
  const auto check = [&](const auto* offsets) {
    offsets += first * segments.stride;
    return segments.stride == 1 ? is_sorted(offsets, 1, last - first)
                                : is_sorted(offsets, segments.stride, last - first);
  };
  return segments.stride == 0 ||
         (segments.is_int64 ? check(static_cast<const int64_t*>(segments.offsets))
                            : check(static_cast<const int32_t*>(segments.offsets)));
}

template bool combine_carries<kCompiledIsa>(const SegmentReduceArgs&, const Tiling&, const Carries&,
                                            int64_t, int64_t);
template bool are_offsets_sorted<kCompiledIsa>(const Segments&, int64_t, int64_t);

}  // namespace torchlot::cpu
