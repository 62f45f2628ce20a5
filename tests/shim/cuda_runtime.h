// The subset of CUDA that the kernels use, on the host. A block's threads run as fibers.
//
// It checks the kernels' logic: indices, barriers and shuffles. It says nothing of their speed, or
// of the memory model.
#pragma once

#include <c10/macros/Macros.h>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier): these are CUDA's names.
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
// One block runs at a time.
#define __shared__ static

struct dim3 {
  unsigned x = 1;
};
extern dim3 threadIdx;
extern dim3 blockIdx;
extern dim3 gridDim;

void __syncthreads();
void __syncwarp();
uint32_t __shfl_sync(unsigned mask, uint32_t value, int lane);
uint32_t __ballot_sync(unsigned mask, int condition);
inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline int __clz(int bits) { return std::countl_zero(static_cast<uint32_t>(bits)); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
// NOLINTEND(bugprone-reserved-identifier)

template <typename T>
T atomicAdd(T* address, T value) {
  const T old = *address;
  *address += value;
  return old;
}

inline void atomicOr(uint32_t* address, uint32_t bits) { *address |= bits; }

namespace shim {
inline bool skips_kernels = false;
inline int64_t launch_count = 0;
inline constexpr int kMaxSharedBytes = 128 << 10;
// The thread continues, so that a test also sees what the rest of the kernel does with bad input.
void fail_assertion(const char* condition);

inline constexpr unsigned kMaxThreads = 256;
using LaneWords = std::array<uint32_t, 6>;
// Returns every lane's `words`. The whole warp must call this.
const std::array<LaneWords, 32>& exchange_in_warp(const LaneWords& words);

void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);
}  // namespace shim

std::byte* get_dynamic_shared_memory();

#undef CUDA_KERNEL_ASSERT
#define CUDA_KERNEL_ASSERT(condition) ((condition) ? void() : shim::fail_assertion(#condition))

enum cudaError_t : uint8_t { cudaSuccess };
enum cudaDeviceAttr : uint8_t {
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin
};
enum cudaFuncAttribute : uint8_t { cudaFuncAttributeMaxDynamicSharedMemorySize };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }

inline cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

// With one multiprocessor, small inputs give both the shortest partitions and ones of many chunks.
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  // In the order of cudaDeviceAttr.
  *value = std::array{8, 1, shim::kMaxSharedBytes}[attribute];
  return cudaSuccess;
}

template <typename Kernel>
cudaError_t cudaFuncSetAttribute(Kernel, cudaFuncAttribute, int) {
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void* target, int byte, size_t size, cudaStream_t) {
  ++shim::launch_count;
  if (!shim::skips_kernels) {
    std::memset(target, byte, size);
  }
  return cudaSuccess;
}

// At most three blocks, so that even small inputs iterate each kernel's grid-stride loop.
template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  ++shim::launch_count;
  if (!shim::skips_kernels) {
    shim::run_grid(config->gridDim.x < 3 ? config->gridDim.x : 3, config->blockDim.x,
                   [&] { kernel(arguments...); });
  }
  return cudaSuccess;
}
