// A warp processes its partition in chunks. It stages each fragment's coefficients in shared memory
// at the fragment's first row, and each element reads the nearest preceding entry. Consecutive
// lanes handle consecutive elements, so loads and stores are coalesced for any segment lengths.
#include "csrc/kernels/cuda/elements.cuh"
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/cuda/segment_partition.cuh"
#include "csrc/kernels/segment_grad_math.h"

namespace torchlot::cuda {
namespace {

// The rows per group in a chunk. Group g has rows g, g + group_count and so on.
template <typename Real>
constexpr int kRowsPerGroup = 64 / sizeof(Real);

// The number of blocks that a multiprocessor has registers for.
constexpr int get_resident_block_count(Reduction reduction, size_t real_bytes) {
  const int float_block_count = reads_data(reduction) ? 3 : 4;
  return real_bytes == sizeof(float) ? float_block_count : 2;
}

template <typename Real>
struct WarpScratch {
  std::array<GradCoefficients<Real>, size_t{kRowsPerGroup<Real>} * kWarpSize>
      row_coefficients;                         // by row, and then by column
  std::array<uint32_t, kWarpSize> start_masks;  // per iteration: the groups that start a fragment
};

// One lane's state in the backward pass of a partition. Every lane of the warp makes every call.
template <Reduction reduction, typename Real>
struct PartitionBackward {
  static constexpr int kRowsPerLane = kRowsPerGroup<Real>;
  // The number of coefficients whose loads are in flight together.
  static constexpr int kBatchSize = 4;

  const SegmentGradArgs& args;
  const PartitionConfig& config;
  WarpScratch<Real>& scratch;
  WarpPartition partition;
  int row = 0;        // the chunk's first row
  int row_count = 0;  // in the chunk

  __device__ void compute_grads() {
    for (; partition.next_fragment < partition.fragment_count; row += row_count) {
      // A short first chunk aligns the stores of a single column.
      const auto misalignment =
          static_cast<int>(config.width == 1 ? (partition.begin.row + row) & (kWarpSize - 1) : 0);
      row_count =
          std::min((config.group_count * kRowsPerLane) - misalignment, partition.row_count - row);
      const int64_t first_row = partition.begin.row + row + partition.group;
      const int local_count = count_local_items(row_count);
      std::array<Real, kRowsPerLane> values{};
      if constexpr (reads_data(reduction)) {
        values = load_batch<Real, kRowsPerLane>(
            args.data, args.data.get_index(first_row, partition.column),
            config.group_count * args.data.row_stride, local_count);
      }
      stage_coefficients();
      convert_to_grads(values);
      visit_elements<Real>(
          args.data_grad, args.data_grad.get_index(first_row, partition.column), [&](auto* first) {
            for_each_address<kRowsPerLane>(
                first, config.group_count * args.data_grad.row_stride,
                partition.has_column ? local_count : 0,
                [&](int i, auto* address) { store_converted(*address, values[i]); });
          });
    }
    partition.check_offsets();
  }

  // How many of the first `count` rows or fragments belong to this lane.
  [[nodiscard]] __device__ int count_local_items(int count) const {
    return config.divide_by_group_count(count - partition.group + config.group_count - 1);
  }

  // Also advances past the fragments that end in this chunk.
  __device__ void stage_coefficients() {
    scratch.start_masks[get_lane_index()] = 0;
    __syncwarp();
    for (int ended_count = kWarpSize; ended_count == kWarpSize;) {
      const SegmentFragment lane_fragment = partition.get_next_fragment();
      const int first = std::max(lane_fragment.start - row, 0);
      const bool has_rows = first < std::min(lane_fragment.end - row, row_count);
      if (has_rows) {
        const int iteration = config.divide_by_group_count(first);
        atomicOr(&scratch.start_masks[iteration], 1U << (first - (iteration * config.group_count)));
      }
      const int64_t segment = partition.begin.segment + partition.next_fragment;
      const auto count = static_cast<int>(std::min<int64_t>(
          find_highest_bit(ballot_lanes(has_rows)) + 1, args.segments.count - segment));
      for (int staged_count = 0; staged_count < count;
           staged_count += kBatchSize * config.group_count) {
        stage_batch(segment, staged_count, count, has_rows ? first : -1);
      }
      ended_count = __popc(
          ballot_lanes(partition.next_fragment + get_lane_index() < partition.fragment_count &&
                       lane_fragment.end - row <= row_count));
      partition.advance(ended_count, lane_fragment);
    }
    __syncwarp();
  }

  // Lane i has the `first_row` of `segment + i`. Each group stages one such segment at a time,
  // starting at `staged_count`.
  __device__ void stage_batch(int64_t segment, int staged_count, int count, int first_row) const {
    const int local_count = count_local_items(count - staged_count);
    segment += staged_count + partition.group;
    const auto load = [&](const Matrix& matrix, bool is_read) {
      return is_read
                 ? load_batch<Real, kBatchSize>(matrix, matrix.get_index(segment, partition.column),
                                                config.group_count * matrix.row_stride, local_count)
                 : std::array<Real, kBatchSize>{};
    };
    const auto grads = load(args.result_grad, true);
    const auto results = load(args.result, reads_data(reduction));
    const auto extras = load(args.extra, reads_extra(reduction));
#pragma unroll
    for (int i = 0; i < kBatchSize; ++i) {
      if (staged_count + (i * config.group_count) < count) {
        const int first =
            shuffle_from_lane(first_row, staged_count + (i * config.group_count) + partition.group);
        if (partition.has_column && i < local_count && first >= 0) {
          const int64_t lane_segment = segment + (int64_t{i} * config.group_count);
          const int64_t length = args.segments.get_clamped_offset(lane_segment + 1) -
                                 args.segments.get_clamped_offset(lane_segment);
          scratch.row_coefficients[(first * config.width) + partition.column_in_block] =
              compute_coefficients<reduction, Real>(grads[i], results[i], extras[i],
                                                    static_cast<Real>(length));
        }
      }
    }
  }

  __device__ void convert_to_grads(std::array<Real, kRowsPerLane>& values) const {
    // Lane i computes the coefficient slot of the fragment that is pending when iteration i begins.
    const int lane = get_lane_index();
    const uint32_t lane_start_mask = scratch.start_masks[lane];
    const int last_start_slot =
        ((lane * config.group_count) + find_highest_bit(lane_start_mask)) * config.width;
    const int previous_iteration =
        find_highest_bit(ballot_lanes(lane_start_mask != 0) & (make_prefix_mask(lane) >> 1));
    const int pending_slot = shuffle_from_lane(last_start_slot, previous_iteration) *
                             static_cast<int>(previous_iteration >= 0);

    const GradCoefficients<Real>* row_coefficients =
        &scratch.row_coefficients[partition.column_in_block];
    const uint32_t group_prefix_mask = make_prefix_mask(partition.group);
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const uint32_t start_mask = scratch.start_masks[i] & group_prefix_mask;
      const int nearest_slot =
          ((i * config.group_count) + find_highest_bit(start_mask)) * config.width;
      const int slot = std::max(shuffle_from_lane(pending_slot, i),
                                nearest_slot * static_cast<int>(start_mask != 0));
      values[i] = compute_element_grad<reduction>(row_coefficients[slot], values[i]);
    }
    __syncwarp();
  }
};

template <typename Real>
__device__ void zero_elements(const Matrix& matrix, int64_t begin, int64_t end) {
  for (int64_t i = begin + get_global_thread_index(); i < end; i += get_global_thread_count()) {
    store(matrix, i, Real{0});
  }
}

template <Reduction reduction, typename Real>
__global__ void __launch_bounds__(kThreadsPerBlock,
                                  get_resident_block_count(reduction, sizeof(Real)))
    segment_grad_kernel(const __grid_constant__ SegmentGradArgs args,
                        const __grid_constant__ PartitionConfig config) {
  __shared__ std::array<WarpScratch<Real>, kWarpsPerBlock> scratch;
  for (int64_t task = get_global_warp_index(); task < config.get_task_count();
       task += get_global_warp_count()) {
    PartitionBackward<reduction, Real>{.args = args,
                                       .config = config,
                                       .scratch = scratch[get_warp_index()],
                                       .partition = WarpPartition(config, task)}
        .compute_grads();
  }
  const Segments& segments = args.segments;
  zero_elements<Real>(args.data_grad, 0, segments.get_clamped_offset(0) * segments.column_count);
  zero_elements<Real>(args.data_grad,
                      segments.get_clamped_offset(segments.count) * segments.column_count,
                      segments.row_count * segments.column_count);
}

}  // namespace

void segment_grad(Workspace& workspace, const SegmentGradArgs& args) {
  visit_gradient(args, [&]<Reduction reduction, typename Real>(
                           std::integral_constant<Reduction, reduction>, Real) {
    const PartitionConfig config = make_partition_config(
        args.segments, /*min_length=*/64, get_resident_block_count(reduction, sizeof(Real)));
    launch_kernel("segment_grad", workspace, ceil_div(config.get_task_count(), kWarpsPerBlock),
                  segment_grad_kernel<reduction, Real>, args, config);
  });
}

}  // namespace torchlot::cuda
