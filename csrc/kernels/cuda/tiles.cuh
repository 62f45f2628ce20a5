// Products of tiles in shared memory, on tensor cores from sm_80 on. Earlier GPUs and full float32
// use FMA instructions on the same layouts.
#pragma once

#include <array>
#include <type_traits>

#include "csrc/kernels/cuda/launch.cuh"
#include "csrc/kernels/cuda/ptx.cuh"

namespace torchlot::cuda {

// The depth is the dimension that a product sums over.
inline constexpr int kTileDepthBytes = 128;

template <typename T>
inline constexpr int kTileDepth = kTileDepthBytes / sizeof(T);

// [extent, depth], or [depth, extent] if transposed. The vectors of each row are permuted, so that
// the same vector of eight consecutive rows causes no bank conflict.
template <typename T, int extent, bool is_transposed>
struct SharedTile {
  T* values;

  [[nodiscard]] __device__ T* get_address(int index, int depth) const {
    const auto row = static_cast<unsigned>(is_transposed ? depth : index);
    const auto column = static_cast<unsigned>(is_transposed ? index : depth);
    constexpr unsigned kRowLength = is_transposed ? extent : kTileDepth<T>;
    return values + ((row * kRowLength) + (column ^ (row % 8 * kVectorWidth<T>)));
  }
};

// One lane's part of a warp's tile, in the layout of the mma instruction.
template <int tile_rows, int tile_columns>
struct Accumulators {
  static constexpr int kRows = tile_rows / 8;
  static constexpr int kColumns = tile_columns / 4;

  std::array<std::array<float, kColumns>, kRows> values;

  static __device__ int get_row(int i) { return (8 * i) + (get_lane_index() / 4); }
  static __device__ int get_column(int j) {
    return (8 * (j / 2)) + (2 * (get_lane_index() % 4)) + (j % 2);
  }

  // Calls `body(i, j)` for each index of `values`.
  template <typename Body>
  static __device__ void for_each_index(const Body& body) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        body(i, j);
      }
    }
  }

  __device__ void add(const Accumulators& other) {
    for_each_index([&](int i, int j) { values[i][j] += other.values[i][j]; });
  }
};

namespace detail {

// 16 indices by 32 bytes of depth: {indices 0-7, indices 8-15} for each half of the depth.
using Fragment = std::array<uint32_t, 4>;

template <typename T, int extent, bool is_transposed>
__device__ Fragment load_fragment(SharedTile<T, extent, is_transposed> tile, int index, int depth) {
  const int lane = get_lane_index();
  if constexpr (std::is_same_v<T, float>) {
    // Both operands take the even depths first, which avoids bank conflicts.
    Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      fragment[i] = ptx::round_to_tf32(
          *tile.get_address(index + (i % 2 * 8) + (lane / 4), depth + (lane % 4 * 2) + (i / 2)));
    }
    return fragment;
  } else if constexpr (is_transposed) {
    return ptx::load_matrices<true>(
        tile.get_address(index + (lane / 8 % 2 * 8), depth + (lane / 16 * 8) + (lane % 8)));
  } else {
    return ptx::load_matrices<false>(
        tile.get_address(index + (lane % 16), depth + (lane / 16 * 8)));
  }
}

template <typename T, int left_extent, int right_extent, bool is_transposed, typename Sums>
__device__ void multiply_by_mma(Sums& sums, SharedTile<T, left_extent, is_transposed> left,
                                int first_row, SharedTile<T, right_extent, is_transposed> right,
                                int first_column) {
  auto& c = sums.values;
#pragma unroll
  for (int depth = 0; depth < kTileDepth<T>; depth += 2 * kVectorWidth<T>) {
    std::array<Fragment, Sums::kColumns / 4> columns;
#pragma unroll
    for (int j = 0; j < Sums::kColumns / 4; ++j) {
      columns[j] = load_fragment(right, first_column + (16 * j), depth);
    }
#pragma unroll
    for (int i = 0; i < Sums::kRows; i += 2) {
      const Fragment rows = load_fragment(left, first_row + (8 * i), depth);
#pragma unroll
      for (int j = 0; j < Sums::kColumns; j += 2) {
        ptx::multiply_add<T>({&c[i][j], &c[i][j + 1], &c[i + 1][j], &c[i + 1][j + 1]}, rows,
                             {columns[j / 4][j / 2 % 2], columns[j / 4][2 + (j / 2 % 2)]});
      }
    }
  }
}

template <typename T, int left_extent, int right_extent, bool is_transposed, typename Sums>
__device__ void multiply_by_fma(Sums& sums, SharedTile<T, left_extent, is_transposed> left,
                                int first_row, SharedTile<T, right_extent, is_transposed> right,
                                int first_column) {
  auto& c = sums.values;
#pragma unroll 4
  for (int depth = 0; depth < kTileDepth<T>; ++depth) {
    std::array<float, Sums::kColumns> columns;
#pragma unroll
    for (int j = 0; j < Sums::kColumns; ++j) {
      columns[j] = *right.get_address(first_column + Sums::get_column(j), depth);
    }
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const float row = *left.get_address(first_row + Sums::get_row(i), depth);
#pragma unroll
      for (int j = 0; j < Sums::kColumns; ++j) {
        c[i][j] += row * columns[j];
      }
    }
  }
}

}  // namespace detail

// The whole warp must call this. Adds the products of `left`'s indices from `first_row` and
// `right`'s from `first_column`. Tensor cores round float operands to TF32.
template <bool uses_tensor_cores, typename T, int left_extent, int right_extent, bool is_transposed,
          typename Sums>
__device__ void multiply_tiles(Sums& sums, SharedTile<T, left_extent, is_transposed> left,
                               int first_row, SharedTile<T, right_extent, is_transposed> right,
                               int first_column) {
  if constexpr (TORCHLOT_SM80 && uses_tensor_cores) {
    detail::multiply_by_mma(sums, left, first_row, right, first_column);
  } else {
    detail::multiply_by_fma(sums, left, first_row, right, first_column);
  }
}

}  // namespace torchlot::cuda
