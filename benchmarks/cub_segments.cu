// CUB's segmented sum, a baseline for gpu_operators.py.
#include <cstdint>
#include <cub/device/device_segmented_reduce.cuh>

// With a null `scratch`, it only sets `scratch_bytes`.
extern "C" int cub_segment_sum(void* scratch, size_t* scratch_bytes, const float* data, float* sums,
                               int64_t segment_count, const int64_t* offsets, cudaStream_t stream) {
  return cub::DeviceSegmentedReduce::Sum(scratch, *scratch_bytes, data, sums, segment_count,
                                         offsets, offsets + 1, stream);
}
