// The instructions of csrc/kernels/cuda/ptx.cuh, with the register layouts of the PTX ISA. Lane l
// is thread l % 4 of group l / 4.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <vector>

namespace ptx {

struct PendingCopy {
  void* target;
  std::array<uint8_t, 16> bytes;
};

// For each thread, its committed groups and then its open one.
inline std::deque<std::vector<PendingCopy>>& get_copy_groups() {
  static std::array<std::deque<std::vector<PendingCopy>>, shim::kMaxThreads> groups;
  if (groups[threadIdx.x].empty()) {
    groups[threadIdx.x].emplace_back();
  }
  return groups[threadIdx.x];
}

inline void check_alignment(const void* address) {
  CUDA_KERNEL_ASSERT(reinterpret_cast<uintptr_t>(address) % 16 == 0);
}

// The target holds NaNs until the copy is waited for, so a missing wait or barrier shows.
inline void copy_vector_async(void* target, const void* source, int bytes) {
  check_alignment(target);
  check_alignment(source);
  PendingCopy& copy = get_copy_groups().back().emplace_back(PendingCopy{.target = target});
  std::memcpy(copy.bytes.data(), source, bytes);
  std::memset(target, 0xff, copy.bytes.size());
}

inline void commit_copies() { get_copy_groups().emplace_back(); }

template <int pending_groups>
void wait_for_copies() {
  for (auto& groups = get_copy_groups(); groups.size() > pending_groups + 1; groups.pop_front()) {
    for (const PendingCopy& copy : groups.front()) {
      std::memcpy(copy.target, copy.bytes.data(), copy.bytes.size());
    }
  }
}

// Lanes 8 m to 8 m + 7 give the rows of matrix m. A lane receives two adjacent elements of its
// group's row, or of its group's column if transposed.
template <bool is_transposed>
std::array<uint32_t, 4> load_matrices(const void* row) {
  check_alignment(row);
  shim::LaneWords operand{};
  std::memcpy(operand.data(), row, 16);
  const auto& rows = shim::exchange_in_warp(operand);
  const size_t group = threadIdx.x % 32 / 4;
  const size_t thread = threadIdx.x % 4;
  std::array<uint32_t, 4> words;
  for (size_t matrix = 0; matrix < 4; ++matrix) {
    const auto get_element = [&](size_t row_index) {
      return (rows[(8 * matrix) + row_index][group / 2] >> (group % 2 * 16)) & 0xffffU;
    };
    words[matrix] = is_transposed ? get_element(2 * thread) | get_element((2 * thread) + 1) << 16
                                  : rows[(8 * matrix) + group][thread];
  }
  return words;
}

inline uint32_t round_to_tf32(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isfinite(value) ? (bits + 0x1000U) & ~0x1fffU : bits;
}

// Word i of `a` is in row group + 8 (i % 2) and half i / 2 of the depth. Word i of `b` is in column
// `group` and half i. Entry i of `c` is in row group + 8 (i / 2) and column 2 thread + i % 2.
template <typename T>
void multiply_add(std::array<float*, 4> c, const std::array<uint32_t, 4>& a,
                  std::array<uint32_t, 2> b) {
  using Elements = std::array<T, 4 / sizeof(T)>;
  const shim::LaneWords operands{a[0], a[1], a[2], a[3], b[0], b[1]};
  const auto& lanes = shim::exchange_in_warp(operands);
  const size_t lane = threadIdx.x % 32;
  for (size_t i = 0; i < 4; ++i) {
    const size_t row_lanes = lane / 4 * 4;
    const size_t column_lanes = ((lane % 4 * 2) + (i % 2)) * 4;
    for (size_t k = 0; k < 8; ++k) {
      const auto left = std::bit_cast<Elements>(lanes[row_lanes + (k % 4)][(k / 4 * 2) + (i / 2)]);
      const auto right = std::bit_cast<Elements>(lanes[column_lanes + (k % 4)][4 + (k / 4)]);
      for (size_t element = 0; element < left.size(); ++element) {
        *c[i] += static_cast<float>(left[element]) * static_cast<float>(right[element]);
      }
    }
  }
}

}  // namespace ptx
