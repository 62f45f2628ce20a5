// Pads a batch of indices, so that a run has few distinct shapes.
#pragma once

#include <algorithm>
#include <cstdint>

#include "csrc/kernels/backend.h"

namespace torchlot {

inline constexpr int64_t kMaxPaddingMultiple = int64_t{1} << 24;

// An empty batch is padded to `multiple` rows, so that its step needs no special case.
constexpr int64_t get_padded_length(int64_t length, int64_t multiple) {
  return std::max<int64_t>(ceil_div(length, multiple), 1) * multiple;
}

// Padding repeats the first index, so it adds no other record and cannot raise the batch's sequence
// length. Only an empty batch is padded with index 0.
template <typename Index>
TORCHLOT_HOST_DEVICE void pad_position(const PaddingArgs& job, int64_t position) {
  const auto* indices = static_cast<const Index*>(job.indices);
  const bool is_valid = position < job.length;
  static_cast<Index*>(job.padded)[position] =
      job.length == 0 ? 0 : indices[is_valid ? position : 0];
  job.mask[position] = is_valid;
}

}  // namespace torchlot
