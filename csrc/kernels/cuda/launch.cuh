// The launch helper for every kernel. Kernels use grid-stride loops, so the grid never limits a
// size.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstddef>
#include <stdexcept>
#include <string>

#include "csrc/kernels/backend.h"

namespace torchlot::cuda {

inline constexpr int kThreadsPerBlock = 256;
inline constexpr int kWarpSize = 32;
inline constexpr int kWarpsPerBlock = kThreadsPerBlock / kWarpSize;
inline constexpr int64_t kMaxGridSize = int64_t{1} << 20;

inline void check_cuda(cudaError_t status, const char* operation) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("torchlot: ") + operation +
                             " failed: " + cudaGetErrorString(status));
  }
}

inline int get_device_attribute(cudaDeviceAttr attribute) {
  int device = 0;
  int value = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  check_cuda(cudaDeviceGetAttribute(&value, attribute, device), "cudaDeviceGetAttribute");
  return value;
}

inline int get_multiprocessor_count() {
  return get_device_attribute(cudaDevAttrMultiProcessorCount);
}
inline int get_max_shared_bytes() {
  return get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
}

struct Grid {
  int64_t blocks;
  int shared_bytes;  // of dynamic shared memory
};

template <typename... Parameters, typename... Arguments>
void launch_kernel(const char* name, Workspace& workspace, Grid grid, void (*kernel)(Parameters...),
                   const Arguments&... arguments) {
  if (grid.blocks == 0) {
    return;
  }
  if (grid.shared_bytes > 0) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    grid.shared_bytes),
               name);
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(grid.blocks, kMaxGridSize)));
  config.blockDim = dim3(kThreadsPerBlock);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(workspace.get_stream());
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

template <typename... Parameters, typename... Arguments>
void launch_kernel(const char* name, Workspace& workspace, int64_t block_count,
                   void (*kernel)(Parameters...), const Arguments&... arguments) {
  launch_kernel(name, workspace, Grid{.blocks = block_count}, kernel, arguments...);
}

// The host shim defines its own.
#ifdef __CUDACC__
__device__ inline std::byte* get_dynamic_shared_memory() {
  extern __shared__ __align__(128) std::byte dynamic_shared_memory[];
  return dynamic_shared_memory;
}
#endif

__device__ inline int get_thread_index() { return static_cast<int>(threadIdx.x); }
__device__ inline int get_lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ inline int get_warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }
__device__ inline int64_t get_block_index() { return blockIdx.x; }
__device__ inline int64_t get_block_count() { return gridDim.x; }
__device__ inline int64_t get_global_warp_index() {
  return (get_block_index() * kWarpsPerBlock) + get_warp_index();
}
__device__ inline int64_t get_global_warp_count() { return get_block_count() * kWarpsPerBlock; }
__device__ inline int64_t get_global_thread_index() {
  return (get_block_index() * kThreadsPerBlock) + get_thread_index();
}
__device__ inline int64_t get_global_thread_count() { return get_block_count() * kThreadsPerBlock; }

}  // namespace torchlot::cuda
