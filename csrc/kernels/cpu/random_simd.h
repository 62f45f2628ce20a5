// Random variates in tiles. A tile is generated from 16 consecutive ChaCha blocks, so its values
// depend only on the key, the nonce and the tile index: not on the instruction set or thread count.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "csrc/kernels/cpu/isa.h"
#include "csrc/kernels/noise_math.h"

namespace torchlot::cpu {

inline constexpr int kWordsPerGap = 4;
inline constexpr int64_t kGapsPerTile = kTileBlocks * kBlockWords / kWordsPerGap;
using GapBuffer = std::array<int64_t, 2 * kGapsPerTile>;

struct TileAddress {
  const Key* key;
  uint64_t nonce;
  uint64_t tile;
};

// data[i] = round_to_grid(data[i] + stddev * z[i]) * scale, with z[0] the first value of the tile
// at `start`.
template <Isa isa, typename T>
void add_gaussians(TileAddress start, T* data, int64_t count, const NoiseConstants& constants);

// Writes the geometric gaps of one or two tiles to `buffer`, and advances `address` past them.
template <Isa isa>
std::span<int64_t> generate_gaps(TileAddress& address, Geometric distribution, GapBuffer& buffer);

}  // namespace torchlot::cpu
