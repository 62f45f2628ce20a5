#include "csrc/sampling/epoch_permutations.h"

#include <algorithm>
#include <array>
#include <utility>

#include "csrc/kernels/floats.h"
#include "csrc/random/permutation.h"

namespace torchlot {
namespace {

// The purposes that an epoch's seed is split into.
enum SeedPurpose : uint8_t { kWithinBlock, kBlockOrder, kHeadSlot, kTailSlot };

}  // namespace

void EpochPermutations::read_indices(Uint128 first_position, int64_t stride,
                                     std::span<int64_t> indices) const {
  while (!indices.empty()) {
    const auto epoch = static_cast<uint64_t>(first_position / size_);
    const auto position = static_cast<int64_t>(first_position % size_);
    const uint64_t seed = split_mix(seed_, epoch);
    const Block block = find_block(epoch, seed, position);
    const Permutation within_block(block.length,
                                   split_mix(split_mix(seed, kWithinBlock), block.first_example));
    const int64_t start = position - block.first_position;
    const int64_t chunk_length =
        std::min(ceil_div(block.length - start, stride), std::ssize(indices));
    const std::span<int64_t> chunk = indices.first(chunk_length);
    for (int64_t i = 0; i < chunk_length; ++i) {
      chunk[i] = start + (i * stride);
    }
    within_block.apply(chunk);
    for (int64_t& index : chunk) {
      index += offset_ + block.first_example;
    }
    first_position += static_cast<Uint128>(chunk_length) * stride;
    indices = indices.subspan(chunk_length);
  }
}

// An epoch partitions the stream into a partial head block, full blocks and a partial tail block.
// The full blocks are permuted, and each partial block is inserted at a random slot between them.
EpochPermutations::Block EpochPermutations::find_block(uint64_t epoch, uint64_t seed,
                                                       int64_t position) const {
  if (block_size_ >= size_) {
    return {.first_position = 0, .first_example = 0, .length = size_};
  }
  const int64_t head_length = scale_to_range(seed_ + (epoch * kGoldenGamma), block_size_);
  const int64_t full_block_count = (size_ - head_length) / block_size_;
  const int64_t tail_length = (size_ - head_length) % block_size_;

  struct PartialBlock {
    uint64_t slot_bits;
    int64_t first_example;
    int64_t length;
  };
  std::array<PartialBlock, 2> partial_blocks{
      {{.slot_bits = split_mix(seed, kHeadSlot), .first_example = 0, .length = head_length},
       {.slot_bits = split_mix(seed, kTailSlot),
        .first_example = size_ - tail_length,
        .length = tail_length}}};
  if (partial_blocks[0].slot_bits > partial_blocks[1].slot_bits) {
    std::swap(partial_blocks[0], partial_blocks[1]);
  }
  int64_t skipped_count = 0;
  for (const auto& [slot_bits, first_example, length] : partial_blocks) {
    const int64_t start =
        skipped_count + (scale_to_range(slot_bits, full_block_count + 1) * block_size_);
    if (position < start) {
      break;
    }
    if (position < start + length) {
      return {.first_position = start, .first_example = first_example, .length = length};
    }
    skipped_count += length;
  }
  const int64_t slot = (position - skipped_count) / block_size_;
  const Permutation block_order(full_block_count, split_mix(seed, kBlockOrder));
  return {.first_position = skipped_count + (slot * block_size_),
          .first_example = head_length + (block_order(slot) * block_size_),
          .length = block_size_};
}

}  // namespace torchlot
