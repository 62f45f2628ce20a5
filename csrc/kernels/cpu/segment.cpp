#include <ATen/Parallel.h>

#include <atomic>
#include <cstring>

#include "csrc/check.h"
#include "csrc/kernels/cpu/chunks.h"
#include "csrc/kernels/cpu/kernels.h"
#include "csrc/kernels/cpu/segment_simd.h"
#include "csrc/kernels/reducers.h"

namespace torchlot::cpu {
namespace {

// Splits [0, count) among torch's threads. Returns whether `predicate(isa, begin, end)` is true for
// every subrange.
template <typename Predicate>
bool parallel_all_of(int64_t count, int64_t grain_size, const Predicate& predicate) {
  std::atomic<bool> all_true = true;
  at::parallel_for(0, count, grain_size, [&](int64_t begin, int64_t end) {
    if (!dispatch_isa([&](auto isa) { return predicate(isa, begin, end); })) {
      all_true = false;
    }
  });
  return all_true;
}

void check_offsets(const Segments& segments) {
  const auto is_sorted = [&](auto isa, int64_t first, int64_t last) {
    return are_offsets_sorted<isa()>(segments, first, last);
  };
  if (!parallel_all_of(segments.count, kGrainSize, is_sorted)) {
    for (int64_t i = 0; i < segments.count; ++i) {
      check_argument(segments.get_offset(i) <= segments.get_offset(i + 1),
                     "offsets[{}] is {} and offsets[{}] is {}: offsets must not decrease", i,
                     segments.get_offset(i), i + 1, segments.get_offset(i + 1));
    }
  }
  for (const int64_t end : {int64_t{0}, segments.count}) {
    check_argument(segments.get_offset(end) == segments.get_clamped_offset(end),
                   "offsets[{}] is {}: offsets must lie between 0 and the {} rows of data", end,
                   segments.get_offset(end), segments.row_count);
  }
}

int64_t get_tile_column_count(const Segments& segments) {
  return std::clamp<int64_t>(segments.column_count, 1, kMaxTileColumns);
}

int64_t get_grain_size(const Tiling& tiling) {
  return ceil_div(kGrainSize, tiling.length * get_tile_column_count(tiling.segments));
}

void zero_rows(const Matrix& matrix, int64_t column_count, int64_t first_row, int64_t end_row) {
  const auto row_bytes = static_cast<int64_t>(c10::elementSize(matrix.type)) * column_count;
  at::parallel_for(first_row * row_bytes, end_row * row_bytes, 8 * kGrainSize,
                   [&](int64_t begin, int64_t end) {
                     std::memset(static_cast<char*>(matrix.data) + begin, 0, end - begin);
                   });
}

}  // namespace

void segment_reduce(Workspace& workspace, const SegmentReduceArgs& args) {
  const Segments& segments = args.segments;
  check_offsets(segments);
  // A narrow tile may be copied in full, and must fit in cache. Wide tiles are long enough that
  // their carries are comparatively small.
  const Tiling tiling{.segments = segments,
                      .length = std::max<int64_t>(kMaxTileLength / get_tile_column_count(segments),
                                                  kMinTileLength)};
  Carries carries{.ending_segments = workspace.allocate<int64_t>(tiling.tile_count),
                  .column_count = segments.column_count};
  visit_reducer(args, [&]<typename Reducer>(Reducer) {
    carries.heads =
        workspace.allocate<typename Reducer::State>(tiling.tile_count * segments.column_count);
    carries.tails =
        workspace.allocate<typename Reducer::State>(tiling.tile_count * segments.column_count);
  });

  const auto reduce = [&](auto isa, int64_t begin, int64_t end) {
    return segments.column_count < kLanes
               ? reduce_narrow_tiles<isa()>(args, tiling, carries, begin, end)
               : reduce_wide_tiles<isa()>(args, tiling, carries, begin, end);
  };
  const auto combine = [&](auto isa, int64_t begin, int64_t end) {
    return combine_carries<isa()>(args, tiling, carries, begin, end);
  };
  const bool in_range =
      parallel_all_of(tiling.get_task_count(), get_grain_size(tiling), reduce) &&
      parallel_all_of(tiling.get_task_count(),
                      ceil_div(kGrainSize / 8, get_tile_column_count(segments)), combine);
  check_argument(in_range,
                 "a segment's result overflows {}: pass a wider dtype, such as torch.float64",
                 c10::getDtypeNames(args.output.type).first);
}

void segment_grad(Workspace&, const SegmentGradArgs& args) {
  const Segments& segments = args.segments;
  check_offsets(segments);
  zero_rows(args.data_grad, segments.column_count, 0, segments.get_offset(0));
  zero_rows(args.data_grad, segments.column_count, segments.get_offset(segments.count),
            segments.row_count);
  const Tiling tiling{.segments = segments,
                      .length = kBufferLength / get_tile_column_count(segments)};
  at::parallel_for(
      0, tiling.get_task_count(), get_grain_size(tiling), [&](int64_t begin, int64_t end) {
        dispatch_isa([&](auto isa) { compute_tile_grads<isa()>(args, tiling, begin, end); });
      });
}

}  // namespace torchlot::cpu
