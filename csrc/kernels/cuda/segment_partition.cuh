// Assigns each warp an equal range of the merge path, by a block of columns. Warps share no state.
//
// The host cannot read the offsets without synchronizing. So they are validated here, and a
// partition stays within the data for any offsets.
#pragma once

#include <utility>

#include "csrc/kernels/cuda/collectives.cuh"

namespace torchlot::cuda {

// A warp's lanes form `group_count` rows of `width` columns. Remaining lanes repeat the last group.
struct PartitionConfig {
  Segments segments;
  int width;
  int group_count;
  int reciprocal;  // of `group_count`, in 16-bit fixed point, rounded up
  int length;      // of a partition
  int64_t column_block_count;
  int64_t partition_count;  // if the segments cover every row

  [[nodiscard]] TORCHLOT_HOST_DEVICE int64_t get_task_count() const {
    return partition_count * column_block_count;
  }
  // count / group_count, for `count` up to 2,048. GPUs have no integer division instruction.
  [[nodiscard]] __device__ int divide_by_group_count(int count) const {
    return (count * reciprocal) >> 16;
  }
};

// A partition has at least `min_length`, which bounds the scratch memory. Above that, the warps
// form full waves of `resident_blocks` per multiprocessor, since a partial wave takes as long.
inline PartitionConfig make_partition_config(const Segments& segments, int min_length,
                                             int resident_blocks) {
  // A fragment's length must fit in 16 bits.
  constexpr int64_t kMaxRowsPerGroup = 1024;

  const int64_t column_count = std::max<int64_t>(segments.column_count, 1);
  // Three blocks of 16 leave no lane idle, where two of 32 would idle a quarter.
  const int64_t max_width = column_count > 32 && column_count <= 48 ? kWarpSize / 2 : kWarpSize;
  const auto width = static_cast<int>(std::min(column_count, max_width));
  const int group_count = kWarpSize / width;
  const int64_t column_block_count = ceil_div(segments.column_count, width);
  const int64_t path_length = segments.row_count + segments.count;
  const int64_t partitions_per_wave =
      std::max<int64_t>(int64_t{get_multiprocessor_count()} * resident_blocks * kWarpsPerBlock /
                            std::max<int64_t>(column_block_count, 1),
                        1);
  const int64_t wave_count = std::max<int64_t>(
      ceil_div(path_length, partitions_per_wave * group_count * kMaxRowsPerGroup), 1);
  const int64_t length =
      std::max<int64_t>(ceil_div(path_length, wave_count * partitions_per_wave), min_length);
  return {.segments = segments,
          .width = width,
          .group_count = group_count,
          .reciprocal = static_cast<int>(ceil_div(1 << 16, group_count)),
          .length = static_cast<int>(length),
          .column_block_count = column_block_count,
          .partition_count = std::max<int64_t>(ceil_div(path_length, length), 1)};
}

// A segment's rows within a partition, relative to the partition's first row.
struct SegmentFragment {
  int start;
  int end;
};

// One lane's view of its warp's task. The last fragment is incomplete, and may be empty.
class WarpPartition {
 public:
  // Every lane of the warp must call this.
  __device__ WarpPartition(const PartitionConfig& config, int64_t task)
      : index(task / config.column_block_count),
        group(std::min(get_lane_index() / config.width, config.group_count - 1)),
        column_in_block(get_lane_index() % config.width),
        column(((task - (index * config.column_block_count)) * config.width) + column_in_block),
        has_column(column < config.segments.column_count &&
                   get_lane_index() < config.group_count * config.width),
        segments_(config.segments) {
    // An idle lane duplicates another lane's loads, which is cheaper than divergence.
    column = std::min(column, segments_.column_count - 1);
    const PathPoint point = find_point((index + (get_lane_index() / kHalfWarp)) * config.length);
    begin = shuffle_from_lane(point, 0);
    const PathPoint end = shuffle_from_lane(point, kHalfWarp);
    const int64_t end_count = end.segment - begin.segment;
    const int64_t length = end.row - begin.row;
    is_valid_ = begin.row >= 0 && end_count >= 0 && length >= 0 &&
                end_count + length <= config.length && (index > 0 || begin.segment == 0) &&
                (index + 1 < config.partition_count || end.segment == segments_.count);
    fragment_count = is_valid_ ? static_cast<int>(end_count) + 1 : 0;
    row_count = is_valid_ ? static_cast<int>(length) : 0;
  }

  // Fragments after the last are empty.
  [[nodiscard]] __device__ int get_fragment_end(int fragment) {
    const bool is_complete = fragment < fragment_count - 1;
    const uint64_t end =
        get_unsigned_offset(begin.segment + (is_complete ? fragment + 1 : 0)) - begin.row;
    const bool is_inside = std::cmp_less_equal(end, row_count);
    is_valid_ = is_valid_ && (is_inside || !is_complete);
    return is_inside && is_complete ? static_cast<int>(end) : row_count;
  }

  // Lane i gets fragment `next_fragment + i`. Every lane of the warp must call this and `advance`.
  [[nodiscard]] __device__ SegmentFragment get_next_fragment() {
    const int end = get_fragment_end(next_fragment + get_lane_index());
    const int previous_end = shuffle_from_lane(end, get_lane_index() - 1);
    const int start = get_lane_index() == 0 ? next_start_ : previous_end;
    is_valid_ = is_valid_ && start <= end;
    return {.start = start, .end = end};
  }

  __device__ void advance(int count, SegmentFragment lane_fragment) {
    const int end = shuffle_from_lane(lane_fragment.end, count - 1);
    next_start_ = count > 0 ? end : next_start_;
    next_fragment += count;
  }

  // Call after the last `advance`. An assertion is a function call, too expensive for inner loops.
  __device__ void check_offsets() const {
    CUDA_KERNEL_ASSERT(0 <= segments_.get_offset(0) &&
                       segments_.get_offset(0) <= segments_.get_offset(segments_.count) &&
                       segments_.get_offset(segments_.count) <= segments_.row_count &&
                       "segment_reduce: offsets must be sorted and lie between 0 and data.size(0)");
    CUDA_KERNEL_ASSERT(is_valid_ && "segment_reduce: offsets must not decrease");
  }

  int64_t index;
  int group;
  int column_in_block;
  int64_t column;
  bool has_column;
  PathPoint begin;
  int fragment_count;
  int row_count;
  int next_fragment = 0;  // the first fragment that `advance` has not consumed

 private:
  static constexpr int kHalfWarp = kWarpSize / 2;

  // Unsigned, so that arithmetic on an invalid offset wraps.
  [[nodiscard]] __device__ uint64_t get_unsigned_offset(int64_t segment) const {
    return static_cast<uint64_t>(segments_.get_offset(segment));
  }

  // Each half-warp finds one point by a 16-ary search, since each iteration is latency-bound.
  [[nodiscard]] __device__ PathPoint find_point(int64_t distance) const {
    const uint64_t target = get_unsigned_offset(0) + distance;
    int64_t low = 0;
    for (uint64_t span = segments_.count; span > 0;) {
      const auto step = static_cast<int64_t>((span + kHalfWarp - 1) / kHalfWarp);
      const int64_t probe = low + (step * ((get_lane_index() % kHalfWarp) + 1));
      const uint32_t at_or_below_target =
          ballot_lanes(probe <= segments_.count && get_unsigned_offset(probe) + probe <= target);
      low += step * __popc(get_lane_index() < kHalfWarp ? at_or_below_target << kHalfWarp
                                                        : at_or_below_target >> kHalfWarp);
      span = step - 1;
    }
    return segments_.find_path_point(distance, low, low);
  }

  const Segments& segments_;
  int next_start_ = 0;
  bool is_valid_;
};

}  // namespace torchlot::cuda
