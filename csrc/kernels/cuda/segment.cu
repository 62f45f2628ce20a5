// A warp processes its partition in chunks. Each lane reduces a run of consecutive rows, and stores
// its state wherever a segment ends. A segmented scan then combines the runs. So the cost per
// element is independent of the segment lengths, and data loads do not depend on the offsets.
//
// Each partition stores the states of its first and last fragments, for a second kernel to combine.
#include "csrc/kernels/cuda/elements.cuh"
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/cuda/segment_partition.cuh"
#include "csrc/kernels/reducers.h"

namespace torchlot::cuda {
namespace {

// The rows in a lane's run: as many as fit in shared memory, and odd to avoid bank conflicts.
template <typename State>
constexpr int kRunLength = std::min<int>(17, (170 / sizeof(State)) | 1);

template <typename Reducer>
constexpr int kResidentBlocks = sizeof(typename Reducer::Value) == 4 ? 4 : 2;

template <typename Reducer>
struct WarpScratch {
  using State = Reducer::State;
  static constexpr int kPitch = kWarpSize + 1;

  // The chunk's values, or its states with shape [row of the run, lane].
  union {
    std::array<typename Reducer::Value, size_t{kRunLength<State>} * kWarpSize> values;
    std::array<State, size_t{kRunLength<State>} * kPitch> states;
  };
  std::array<uint32_t, kWarpSize> end_masks;  // per group: the rows of its run that end a fragment
};

// `heads` and `tails` have shape [column_count, partition_count].
template <typename State>
struct Carries {
  State* heads;
  State* tails;
  int64_t* head_segments;  // per partition: the first segment that ends in it, or -1
};

// Returns false if the result overflows its integer type.
template <typename Reducer>
__device__ bool store_result(const Reducer& reducer, const SegmentReduceArgs& args,
                             typename Reducer::State state, int64_t index, double row_count) {
  using Result = Reducer::Result;
  if constexpr (requires { reducer.get_extra(state); }) {
    store(args.extra, index, reducer.get_extra(state));
  }
  const Result result =
      row_count == 0 ? get_empty_result<Result>(args) : reducer.finalize(state, row_count);
  return store(args.output, index, result) && is_result_in_range<Reducer>(state);
}

__device__ void check_results(bool in_range) {
  CUDA_KERNEL_ASSERT(in_range && "segment_reduce: a result overflows its integer type");
}

// One lane's state while reducing a partition. Every lane of the warp makes every call.
template <typename Reducer>
struct PartitionReducer {
  using Value = Reducer::Value;
  using State = Reducer::State;
  static constexpr int kRowsPerLane = kRunLength<State>;
  static constexpr int kPitch = WarpScratch<Reducer>::kPitch;
  using Run = std::array<Value, kRowsPerLane>;

  const Reducer& reducer;
  const SegmentReduceArgs& args;
  const PartitionConfig& config;
  const Carries<State>& carries;
  WarpScratch<Reducer>& scratch;
  WarpPartition partition;
  int row = 0;        // the chunk's first row
  int row_count = 0;  // in the chunk
  bool in_range = true;

  __device__ void reduce() {
    // Narrow rows are loaded as one flat array, and transposed through shared memory.
    const bool is_flat = config.group_count > 1 && config.column_block_count == 1 &&
                         args.data.row_stride == config.width &&
                         (args.data.column_stride == 1 || config.width == 1);
    State pending = reducer.identity();
    for (; partition.next_fragment < partition.fragment_count; row += row_count) {
      // Only the last chunk may be partial, since its zero padding enters the pending state.
      row_count = std::min(config.group_count * kRowsPerLane, partition.row_count - row);
      Run run = is_flat ? load_flat() : load_run();
      const int end_fragment = mark_fragment_ends();
      if (is_flat) {
        run = transpose_run(run);
      }
      pending = scan_runs(run, pending);
      emit_results(end_fragment);
    }
    if (partition.column == 0 && get_lane_index() == 0) {
      carries.head_segments[partition.index] =
          partition.fragment_count > 1 ? partition.begin.segment : -1;
    }
    partition.check_offsets();
    check_results(in_range);
  }

  [[nodiscard]] __device__ Run load_flat() const {
    return load_batch<Value, kRowsPerLane>(
        args.data, ((partition.begin.row + row) * config.width) + get_lane_index(),
        StaticStride<kWarpSize>{},
        ((row_count * config.width) - get_lane_index() + kWarpSize - 1) / kWarpSize);
  }

  [[nodiscard]] __device__ Run load_run() const {
    const int first = partition.group * kRowsPerLane;
    return load_batch<Value, kRowsPerLane>(
        args.data, args.data.get_index(partition.begin.row + row + first, partition.column),
        args.data.row_stride, row_count - first);
  }

  [[nodiscard]] __device__ Run transpose_run(Run run) const {
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      scratch.values[(i * kWarpSize) + get_lane_index()] = run[i];
    }
    __syncwarp();
    const int first = (partition.group * kRowsPerLane * config.width) + partition.column_in_block;
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      run[i] = scratch.values[first + (i * config.width)];
    }
    __syncwarp();
    return run;
  }

  // Returns the first fragment that does not end in this chunk.
  __device__ int mark_fragment_ends() {
    int fragment = partition.next_fragment;
    scratch.end_masks[get_lane_index()] = 0;
    __syncwarp();
    for (int ended_count = kWarpSize; ended_count == kWarpSize; fragment += ended_count) {
      const int last_row = partition.get_fragment_end(fragment + get_lane_index()) - row - 1;
      const bool ends_here =
          fragment + get_lane_index() < partition.fragment_count && last_row < row_count;
      if (ends_here && last_row >= 0) {
        atomicOr(&scratch.end_masks[last_row / kRowsPerLane], 1U << (last_row % kRowsPerLane));
      }
      ended_count = __popc(ballot_lanes(ends_here));
    }
    __syncwarp();
    return fragment;
  }

  // Stores the state of each fragment that ends in this chunk at its last row. `pending` is the
  // state of the rows before the chunk. Returns the pending state for the next chunk.
  [[nodiscard]] __device__ State scan_runs(const Run& run, State pending) const {
    const int lane = get_lane_index();
    const uint32_t end_mask = scratch.end_masks[partition.group];
    const int64_t first_row = partition.begin.row + row + (int64_t{partition.group} * kRowsPerLane);
    // `pending` is combined afterwards, so that rounding errors do not grow with every row.
    State state = reducer.identity();
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      state = reducer.combine(state, reducer.lift(run[i], first_row + i));
      if ((end_mask & (1U << i)) != 0) {
        scratch.states[(i * kPitch) + lane] = state;
        state = reducer.identity();
      }
    }
    const auto combine_into_first = [&](State earlier) {
      State& first = scratch.states[(find_lowest_bit(end_mask) * kPitch) + lane];
      first = reducer.combine(earlier, first);
    };
    if (partition.group == 0 && end_mask == 0) {
      state = reducer.combine(pending, state);
    } else if (partition.group == 0) {
      combine_into_first(pending);
    }
    if (config.group_count > 1) {
      // A lane's pending fragment extends back to the nearest group in which a fragment ends.
      const int limit = std::max(
          find_highest_bit(ballot_lanes(end_mask != 0) & make_prefix_mask(lane)), config.width - 1);
      for (int distance = config.width; distance < config.group_count * config.width;
           distance *= 2) {
        const State earlier = shuffle_from_lane(state, lane - distance);
        if (lane - distance + config.width > limit) {
          state = reducer.combine(earlier, state);
        }
      }
      state = shuffle_from_lane(
          state, lane + (config.width * (partition.group == 0 ? config.group_count - 1 : -1)));
      if (partition.group > 0 && end_mask != 0) {
        combine_into_first(state);
      }
    }
    __syncwarp();
    return state;
  }

  // One lane loads each fragment's bounds, and one group stores its result, so both are coalesced.
  __device__ void emit_results(int end_fragment) {
    while (partition.next_fragment < end_fragment) {
      const int fragment = partition.next_fragment;
      const int count = std::min(end_fragment - fragment, int{kWarpSize});
      const SegmentFragment lane_fragment = partition.get_next_fragment();
      partition.advance(count, lane_fragment);
      const int last_row = std::max(std::min(lane_fragment.end - row, row_count) - 1, 0);
      const int slot =
          (last_row % kRowsPerLane * kPitch) + (last_row / kRowsPerLane * config.width);
      const int packed_slot_and_length =
          (slot << 16) | std::max(lane_fragment.end - lane_fragment.start, 0);
      int64_t index = args.output.get_index(partition.begin.segment + fragment + partition.group,
                                            partition.column);
      for (int iteration = 0; iteration < count;
           iteration += config.group_count, index += config.group_count * args.output.row_stride) {
        const int packed = shuffle_from_lane(packed_slot_and_length, iteration + partition.group);
        if (partition.has_column && iteration + partition.group < count) {
          emit_result(fragment + iteration + partition.group, index, packed >> 16, packed & 0xffff);
        }
      }
    }
    __syncwarp();
  }

  __device__ void emit_result(int fragment, int64_t index, int slot, int length) {
    const State state =
        length > 0 ? scratch.states[slot + partition.column_in_block] : reducer.identity();
    if (fragment > 0 && fragment < partition.fragment_count - 1) {
      in_range = store_result(reducer, args, state, index, length) && in_range;
    } else {
      State* states = fragment == partition.fragment_count - 1 ? carries.tails : carries.heads;
      states[(partition.column * config.partition_count) + partition.index] = state;
    }
  }
};

template <typename Reducer>
__global__ void __launch_bounds__(kThreadsPerBlock, kResidentBlocks<Reducer>)
    reduce_partitions_kernel(const __grid_constant__ Reducer reducer,
                             const __grid_constant__ SegmentReduceArgs args,
                             const __grid_constant__ PartitionConfig config,
                             const __grid_constant__ Carries<typename Reducer::State> carries) {
  __shared__ std::array<WarpScratch<Reducer>, kWarpsPerBlock> scratch;
  for (int64_t task = get_global_warp_index(); task < config.get_task_count();
       task += get_global_warp_count()) {
    PartitionReducer<Reducer>{.reducer = reducer,
                              .args = args,
                              .config = config,
                              .carries = carries,
                              .scratch = scratch[get_warp_index()],
                              .partition = WarpPartition(config, task)}
        .reduce();
  }
}

// One thread per head, which it combines with the preceding tails. The warp cooperates on long
// sequences of tails.
template <typename Reducer>
__global__ void __launch_bounds__(kThreadsPerBlock)
    combine_carries_kernel(Reducer reducer, const __grid_constant__ SegmentReduceArgs args,
                           const __grid_constant__ PartitionConfig config,
                           Carries<typename Reducer::State> carries) {
  using State = Reducer::State;
  constexpr int kBatchSize = 128 / std::max<int>(sizeof(State), 8);
  const Segments& segments = args.segments;
  const auto get_tail = [&](int64_t i) { return carries.tails[i]; };
  const int64_t head_count = config.partition_count * segments.column_count;
  for (int64_t head = get_global_thread_index(); head - get_lane_index() < head_count;
       head += get_global_thread_count()) {
    const int64_t column = head / config.partition_count;
    const int64_t partition = head - (column * config.partition_count);
    const int64_t segment = head < head_count ? carries.head_segments[partition] : -1;
    const int64_t tail_count =
        segment < 0
            ? 0
            : partition - std::clamp<int64_t>(segments.get_path_distance(segment) / config.length,
                                              0, partition);
    const bool is_long = tail_count > int64_t{4} * kBatchSize;
    State state =
        reduce_strided<kBatchSize>(reducer, is_long ? head : head - tail_count, head, 1, get_tail);
    for (uint32_t remaining_lanes = ballot_lanes(is_long); remaining_lanes != 0;
         remaining_lanes &= remaining_lanes - 1) {
      const int lane = find_lowest_bit(remaining_lanes);
      const int64_t end = head - get_lane_index() + lane;
      const State partial = reduce_strided<kBatchSize>(
          reducer, end - shuffle_from_lane(tail_count, lane) + get_lane_index(), end, kWarpSize,
          get_tail);
      const State total = shuffle_from_lane(reduce_lanes(reducer, partial), 0);
      state = lane == get_lane_index() ? total : state;
    }
    if (segment >= 0) {
      const int64_t row_count =
          segments.get_clamped_offset(segment + 1) - segments.get_clamped_offset(segment);
      check_results(store_result(reducer, args, reducer.combine(state, carries.heads[head]),
                                 (segment * segments.column_count) + column,
                                 static_cast<double>(row_count)));
    }
  }
}

}  // namespace

void segment_reduce(Workspace& workspace, const SegmentReduceArgs& args) {
  visit_reducer(args, [&]<typename Reducer>(Reducer reducer) {
    using State = Reducer::State;
    // The carries then take at most one byte per eight elements.
    const PartitionConfig config = make_partition_config(
        args.segments, 8 * ((2 * sizeof(State)) + sizeof(int64_t)), kResidentBlocks<Reducer>);
    const int64_t head_count = config.partition_count * args.segments.column_count;
    auto* states = workspace.allocate<State>(2 * head_count);
    const Carries<State> carries{
        .heads = states,
        .tails = states + head_count,
        .head_segments = workspace.allocate<int64_t>(config.partition_count)};
    launch_kernel("reduce_partitions", workspace, ceil_div(config.get_task_count(), kWarpsPerBlock),
                  reduce_partitions_kernel<Reducer>, reducer, args, config, carries);
    launch_kernel("combine_carries", workspace, ceil_div(head_count, kThreadsPerBlock),
                  combine_carries_kernel<Reducer>, reducer, args, config, carries);
  });
}

}  // namespace torchlot::cuda
