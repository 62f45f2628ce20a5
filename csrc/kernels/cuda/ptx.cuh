// The PTX instructions that tiles.cuh uses. The host shim emulates each of them.
#pragma once

#include <c10/util/Half.h>
#include <cuda_runtime.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "csrc/kernels/cuda/vectors.cuh"

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define TORCHLOT_SM80 1
#else
#define TORCHLOT_SM80 0
#endif

#ifdef __CUDACC__
namespace ptx {

__device__ inline uint32_t get_shared_address(const void* address) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(address));
}

// Starts to copy `bytes` from global to shared memory, and fills the rest of a vector with zeros.
// Both addresses are aligned. `source` is not read if `bytes` is 0.
__device__ inline void copy_vector_async(void* target, const void* source, int bytes) {
#if TORCHLOT_SM80
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(get_shared_address(target)),
               "l"(source), "r"(bytes)
               : "memory");
#else
  using Bytes = torchlot::cuda::Vector<uint8_t>;
  Bytes& vector = *static_cast<Bytes*>(target);
  vector = bytes == sizeof(Bytes) ? *static_cast<const Bytes*>(source) : Bytes{};
  for (int i = 0; i < bytes % sizeof(Bytes); ++i) {
    vector.values[i] = static_cast<const uint8_t*>(source)[i];
  }
#endif
}

// Ends a group of copies.
__device__ inline void commit_copies() {
#if TORCHLOT_SM80
  asm volatile("cp.async.commit_group;");
#endif
}

// Waits for all but the calling thread's last `pending_groups` groups.
template <int pending_groups>
__device__ void wait_for_copies() {
#if TORCHLOT_SM80
  asm volatile("cp.async.wait_group %0;" ::"n"(pending_groups) : "memory");
#endif
}

// Loads four 8 x 8 matrices of 16-bit elements. Each lane gives the address of one row.
template <bool is_transposed>
__device__ std::array<uint32_t, 4> load_matrices(const void* row) {
  std::array<uint32_t, 4> words;
#define TORCHLOT_LDMATRIX(option)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(get_shared_address(row)))
  if constexpr (is_transposed) {
    TORCHLOT_LDMATRIX(".trans");
  } else {
    TORCHLOT_LDMATRIX("");
  }
#undef TORCHLOT_LDMATRIX
  return words;
}

__device__ inline uint32_t round_to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

// Adds a b to a 16 x 8 matrix c. The depth is 32 bytes of T, and float stands for TF32.
template <typename T>
__device__ void multiply_add(std::array<float*, 4> c, const std::array<uint32_t, 4>& a,
                             std::array<uint32_t, 2> b) {
#define TORCHLOT_MMA(shape, type)                                                     \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(*c[0]), "+f"(*c[1]), "+f"(*c[2]), "+f"(*c[3])                   \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, float>) {
    TORCHLOT_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, c10::Half>) {
    TORCHLOT_MMA("m16n8k16", "f16");
  } else {
    TORCHLOT_MMA("m16n8k16", "bf16");
  }
#undef TORCHLOT_MMA
}

}  // namespace ptx
#else
#include <ptx_emulation.h>
#endif
