// The serial parts of a segmented reduction. The work is partitioned into tiles: equal lengths of
// the merge path, by blocks of columns. The partition, and so the result, is independent of the
// thread count.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "csrc/kernels/cpu/convert_simd.h"

namespace torchlot::cpu {

inline constexpr int kLanes = 16;
inline constexpr int64_t kMaxTileLength = 16384;
inline constexpr int64_t kMinTileLength = kMaxTileLength / kLanes;
inline constexpr int64_t kMaxTileColumns = 1024;
// The length of a kernel's buffers, which are sized for the L1 cache.
inline constexpr int64_t kBufferLength = 4096;

inline constexpr int64_t kPrefetchBytes = 4096;

// The address may be out of bounds, which is harmless for a prefetch.
template <typename Value>
C10_ALWAYS_INLINE void prefetch_vector(const Value* values, int64_t prefetch_bytes) {
  for (size_t line = 0; line < kLanes * sizeof(Value); line += 64) {
    __builtin_prefetch(reinterpret_cast<const char*>(values) + prefetch_bytes + line);
  }
}

// The first column of the vector that covers column `first`, in a row of at least one vector. The
// last vector overlaps the previous one, so that none is partial.
C10_ALWAYS_INLINE int64_t get_vector_start(int64_t first, int64_t column_count) {
  return std::min(first, column_count - kLanes);
}

// The row index of each lane, for a vector that starts at row 0 of packed rows.
C10_ALWAYS_INLINE std::array<int32_t, kLanes> compute_lane_rows(int64_t column_count) {
  std::array<int32_t, kLanes> lane_rows{};
  for (int lane = 0; lane < kLanes; ++lane) {
    lane_rows[lane] = static_cast<int32_t>(lane / column_count);
  }
  return lane_rows;
}

struct Tile {
  int64_t index;  // along the path
  PathPoint begin;
  PathPoint end;
  int64_t column;
  int64_t column_count;

  // A fragment is a segment's rows within the tile. The last is incomplete, and may be empty.
  [[nodiscard]] int64_t get_fragment_count() const { return end.segment - begin.segment + 1; }
  [[nodiscard]] int64_t get_row_count() const { return end.row - begin.row; }
};

struct Tiling {
  Segments segments;
  int64_t length;
  int64_t tile_count = ceil_div(segments.get_path_distance(segments.count), length);
  int64_t column_block_count = ceil_div(segments.column_count, kMaxTileColumns);

  // Blocks have nearly equal widths, so that each is at least a vector wide if the rows are.
  int64_t columns_per_block =
      column_block_count > 1 ? segments.column_count / column_block_count : segments.column_count;

  [[nodiscard]] int64_t get_task_count() const { return tile_count * column_block_count; }

  [[nodiscard]] C10_ALWAYS_INLINE int64_t get_first_column(int64_t block) const {
    return (block * columns_per_block) +
           std::min(block, segments.column_count % column_block_count);
  }

  template <typename Body>
  C10_ALWAYS_INLINE void for_each_tile(int64_t first_task, int64_t end_task,
                                       const Body& body) const {
    Tile tile{.index = -2};
    for (int64_t task = first_task; task < end_task; ++task) {
      if (const int64_t index = task / column_block_count; index != tile.index) {
        tile.begin = index == tile.index + 1
                         ? tile.end
                         : segments.find_path_point(index * length, 0, segments.count);
        tile.end = segments.find_path_point((index + 1) * length, tile.begin.segment,
                                            std::min(tile.begin.segment + length, segments.count));
        tile.index = index;
      }
      const int64_t block = task % column_block_count;
      tile.column = get_first_column(block);
      tile.column_count = get_first_column(block + 1) - tile.column;
      body(tile);
    }
  }

  // Fragment f is the tile's rows bounds[f] to bounds[f + 1].
  C10_ALWAYS_INLINE void fill_bounds(const Tile& tile, int32_t* __restrict bounds) const {
    const auto fill = [&, fragment_count = tile.get_fragment_count(), first_row = tile.begin.row](
                          const auto* offsets, int64_t stride) {
      for (int64_t fragment = 1; fragment < fragment_count; ++fragment) {
        bounds[fragment] = static_cast<int32_t>(offsets[fragment * stride] - first_row);
      }
    };
    // Loops with a compile-time stride are vectorized.
    const auto fill_from = [&](const auto* offsets) {
      if (segments.stride == 1) {
        fill(offsets + tile.begin.segment, 1);
      } else if (segments.stride == 0) {
        fill(offsets, 0);
      } else {
        fill(offsets + (tile.begin.segment * segments.stride), segments.stride);
      }
    };
    segments.is_int64 ? fill_from(static_cast<const int64_t*>(segments.offsets))
                      : fill_from(static_cast<const int32_t*>(segments.offsets));
    bounds[0] = 0;
    bounds[tile.get_fragment_count()] = static_cast<int32_t>(tile.get_row_count());
  }
};

// The partial states of the segments that cross tile boundaries.
struct Carries {
  void* heads;               // [tile_count, column_count] states of each tile's first fragment
  void* tails;               // the same, of its last fragment
  int64_t* ending_segments;  // per tile: the segment from an earlier tile that ends in it, or -1
  int64_t column_count;

  template <typename State>
  C10_ALWAYS_INLINE State* get_states(void* states, int64_t tile, int64_t column) const {
    return static_cast<State*>(states) + (tile * column_count) + column;
  }

  // Sets the tile's `ending_segments` entry. Returns its first fragment that starts in this tile.
  [[nodiscard]] C10_ALWAYS_INLINE int64_t record_first_fragment(const Segments& segments,
                                                                const Tile& tile) const {
    const bool is_continued =
        tile.get_fragment_count() > 1 && segments.get_offset(tile.begin.segment) < tile.begin.row;
    if (tile.column == 0) {
      ending_segments[tile.index] = is_continued ? tile.begin.segment : -1;
    }
    return is_continued ? 1 : 0;
  }
};

// The next three functions return false if an integer result overflows its type.
template <Isa isa>
bool reduce_narrow_tiles(const SegmentReduceArgs& args, const Tiling& tiling,
                         const Carries& carries, int64_t first_task, int64_t end_task);

// For rows of at least kLanes columns, in tiles of kMinTileLength.
template <Isa isa>
bool reduce_wide_tiles(const SegmentReduceArgs& args, const Tiling& tiling, const Carries& carries,
                       int64_t first_task, int64_t end_task);

template <Isa isa>
bool combine_carries(const SegmentReduceArgs& args, const Tiling& tiling, const Carries& carries,
                     int64_t first_task, int64_t end_task);

// A tile must have at most kBufferLength elements.
template <Isa isa>
void compute_tile_grads(const SegmentGradArgs& args, const Tiling& tiling, int64_t first_task,
                        int64_t end_task);

// Whether offsets `first` to `last` never decrease.
template <Isa isa>
bool are_offsets_sorted(const Segments& segments, int64_t first, int64_t last);

}  // namespace torchlot::cpu
