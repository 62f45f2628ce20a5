// Thread-level and warp-level reductions, each in a fixed order.
#pragma once

#include <array>
#include <cstring>

#include "csrc/kernels/cuda/launch.cuh"

namespace torchlot::cuda {

inline constexpr uint32_t kFullWarpMask = 0xffffffffU;

// Combines get_state(i) for i = begin, begin + step, ... below `end`. All loads of a batch are
// issued before the first is used.
template <int batch_size, typename Reducer, typename GetState>
__device__ auto reduce_strided(const Reducer& reducer, int64_t begin, int64_t end, int64_t step,
                               const GetState& get_state) {
  auto state = reducer.identity();
  for (; begin < end; begin += batch_size * step) {
    std::array<decltype(state), batch_size> states;
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      // A branch around each load would serialize them.
      states[i] = get_state(std::min(begin + (i * step), end - 1));
    }
#pragma unroll
    for (int i = 0; i < batch_size; ++i) {
      state = begin + (i * step) < end ? reducer.combine(state, states[i]) : state;
    }
  }
  return state;
}

// Every lane of the warp must call this and the next two functions. `lane` is modulo the warp size.
template <typename T>
__device__ T shuffle_from_lane(T value, int lane) {
  std::array<uint32_t, sizeof(T) / 4> words;
  static_assert(sizeof(words) == sizeof(T));
  std::memcpy(&words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) {
    word = __shfl_sync(kFullWarpMask, word, lane);
  }
  std::memcpy(&value, &words, sizeof(T));
  return value;
}

__device__ inline uint32_t ballot_lanes(bool condition) {
  return __ballot_sync(kFullWarpMask, static_cast<int>(condition));
}

// The first lane of each group of `lane_count`, a power of two, receives the result.
template <typename Reducer, typename State>
__device__ State reduce_lanes(const Reducer& reducer, State state, int lane_count = kWarpSize) {
  for (int distance = lane_count / 2; distance > 0; distance /= 2) {
    state = reducer.combine(state, shuffle_from_lane(state, get_lane_index() + distance));
  }
  return state;
}

// -1 if no bit is set.
__device__ inline int find_highest_bit(uint32_t bits) { return 31 - __clz(static_cast<int>(bits)); }
__device__ inline int find_lowest_bit(uint32_t bits) { return __ffs(static_cast<int>(bits)) - 1; }

__device__ inline uint32_t make_prefix_mask(int bit) { return (2U << bit) - 1; }

}  // namespace torchlot::cuda
