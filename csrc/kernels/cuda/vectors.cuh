// 16-byte accesses to global memory.
#pragma once

#include <array>
#include <cstdint>

#include "csrc/elementary.h"

namespace torchlot::cuda {

inline constexpr int kVectorBytes = 16;

template <typename T>
inline constexpr int kVectorWidth = kVectorBytes / sizeof(T);

template <typename T, int width = kVectorWidth<T>>
struct alignas(width * sizeof(T)) Vector {
  std::array<T, width> values;
};

TORCHLOT_HOST_DEVICE bool is_vector_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

}  // namespace torchlot::cuda
