// What the kernels of clip_factors.h have in common.
#pragma once

#include <array>
#include <span>

#include "csrc/kernels/cuda/collectives.cuh"

namespace torchlot::cuda {

// Enough to fill the device. These kernels seldom have work, and a larger grid is slower to start.
inline int64_t count_resident_warps() {
  return int64_t{2} * kWarpsPerBlock * get_multiprocessor_count();
}

// The whole warp must call this. It calls `body(i)` in order, for each i in [0, count) that
// satisfies `predicate`.
template <typename Predicate, typename Body>
__device__ void for_each_index_if(int64_t count, const Predicate& predicate, const Body& body) {
  for (int64_t first = 0; first < count; first += kWarpSize) {
    const int64_t index = first + get_lane_index();
    for (uint32_t bits = ballot_lanes(index < count && predicate(index)); bits != 0;
         bits &= bits - 1) {
      body(first + find_lowest_bit(bits));
    }
  }
}

template <typename Body>
__device__ void for_each_fallback_example(const FallbackSet& fallback, const Body& body) {
  if (*fallback.has_fallback != 0) {
    for_each_index_if(fallback.examples, [&](int64_t i) { return fallback.contains(i); }, body);
  }
}

}  // namespace torchlot::cuda
