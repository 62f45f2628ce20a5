// Splits several arrays into chunks, so that one parallel loop processes them all.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace torchlot::cpu {

// The minimum number of elements per thread that amortizes the cost of waking it.
inline constexpr int64_t kGrainSize = 32'768;

struct Chunk {
  size_t array_index;
  int64_t begin;
  int64_t length;
  int64_t flat_offset;  // of the first element, in the concatenation of all arrays
};

inline int64_t get_total_length(std::span<const Chunk> chunks) {
  return chunks.empty() ? 0 : chunks.back().flat_offset + chunks.back().length;
}

inline void append_chunks(std::vector<Chunk>& chunks, size_t array_index, int64_t length,
                          int64_t chunk_length) {
  for (int64_t begin = 0; begin < length; begin += chunk_length) {
    chunks.push_back({.array_index = array_index,
                      .begin = begin,
                      .length = std::min(chunk_length, length - begin),
                      .flat_offset = get_total_length(chunks)});
  }
}

// Calls `body(local_chunks)` on each of torch's threads. Chunks differ in length, so the partition
// is by element: a chunk belongs to the thread whose range contains its first element.
template <typename Body>
void parallel_for_chunks(std::span<const Chunk> chunks, int64_t grain_size, const Body& body) {
  const auto find_first_chunk = [&](int64_t flat_offset) {
    return std::ranges::lower_bound(chunks, flat_offset, {}, &Chunk::flat_offset);
  };
  at::parallel_for(0, get_total_length(chunks), grain_size, [&](int64_t begin, int64_t end) {
    body(std::span(find_first_chunk(begin), find_first_chunk(end)));
  });
}

template <typename Body>
void parallel_for_each_chunk(std::span<const Chunk> chunks, int64_t grain_size, const Body& body) {
  parallel_for_chunks(chunks, grain_size, [&](std::span<const Chunk> local_chunks) {
    std::ranges::for_each(local_chunks, body);
  });
}

}  // namespace torchlot::cpu
