#pragma once

#include <cstdint>
#include <span>

#include "csrc/kernels/cpu/isa.h"

namespace torchlot::cpu {

// One group of one image. The patch matrix is never built: its entry for a tap and an output
// position is image[taps[tap] + positions[position]].
template <typename T>
struct CorrelationArgs {
  const T* image;  // padded
  std::span<const int64_t> taps;
  std::span<const int64_t> positions;
  const T* output_grad;  // [channels, positions]
  int64_t channels;
  T* weight_grad;  // [taps, channels]
  bool accumulate;
  T* scattered_grad;  // scratch up to the last position; zero at offsets not in `positions`
};

template <Isa isa, typename T>
void correlate(const CorrelationArgs<T>& args);

}  // namespace torchlot::cpu
