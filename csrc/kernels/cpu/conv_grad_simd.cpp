#include "csrc/kernels/cpu/conv_grad_simd.h"

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <array>
#include <functional>

namespace torchlot::cpu {
namespace {

using at::vec::Vectorized;

// Positions are processed in blocks whose gradients stay in the L1 cache.
constexpr int64_t kPositionBlock = 96;

// A tile of the result is held in registers: `vector_count` vectors of channels by kTileTaps taps.
constexpr int kMaxVectors = kCompiledIsa == Isa::kAvx512 ? 4 : 2;
template <int vector_count>
constexpr int kTileTaps = vector_count == kMaxVectors ? 6 : 8;

struct Tile {
  int64_t first_tap;
  int64_t first_channel;
  int64_t channels;
  int64_t first_position;
  int64_t positions;
};

// Stores or accumulates the first `taps` by `channels` elements of `sums`.
template <typename T, size_t kTaps, size_t vector_count>
C10_ALWAYS_INLINE void store_sums(
    const std::array<std::array<Vectorized<T>, vector_count>, kTaps>& sums, int64_t taps,
    int64_t channels, bool accumulate, T* out, int64_t stride) {
  using Vec = Vectorized<T>;
#pragma GCC unroll 8
  for (int64_t tap = 0; tap < int64_t{kTaps}; ++tap) {
#pragma GCC unroll 4
    for (int64_t v = 0; v < int64_t{vector_count}; ++v) {
      const int64_t lanes = std::min<int64_t>(Vec::size(), channels - (v * Vec::size()));
      if (tap < taps && lanes > 0) {
        T* address = out + (tap * stride) + (v * Vec::size());
        (accumulate ? Vec::loadu(address, lanes) + sums[tap][v] : sums[tap][v])
            .store(address, lanes);
      }
    }
  }
}

// `grads` is [tile.positions, vectors of channels].
template <int vector_count, typename T>
void correlate_tile(const CorrelationArgs<T>& args, const Tile& tile, const T* grads) {
  using Vec = Vectorized<T>;
  constexpr int kTaps = kTileTaps<vector_count>;
  const int64_t taps = std::min<int64_t>(kTaps, std::ssize(args.taps) - tile.first_tap);

  T* const out = args.weight_grad + (tile.first_tap * args.channels) + tile.first_channel;
  const int64_t out_stride = args.channels;

  std::array<const T*, kTaps> pixels{};
  std::array<std::array<Vec, vector_count>, kTaps> sums;
#pragma GCC unroll 8
  for (int tap = 0; tap < kTaps; ++tap) {
    // A partial tile repeats its last tap, and those sums are not stored.
    pixels[tap] = args.image + args.taps[tile.first_tap + std::min<int64_t>(tap, taps - 1)];
    sums[tap].fill(Vec(0));
    // Prefetch the next tile's output.
#pragma GCC unroll 4
    for (int v = 0; v < vector_count; ++v) {
      __builtin_prefetch(out + ((kTaps + tap) * out_stride) + (v * Vec::size()), 1);
    }
  }
  for (const int64_t position : args.positions.subspan(tile.first_position, tile.positions)) {
    std::array<Vec, vector_count> grad;
#pragma GCC unroll 4
    for (int v = 0; v < vector_count; ++v, grads += Vec::size()) {
      grad[v] = Vec::loadu(grads);
    }
#pragma GCC unroll 8
    for (int tap = 0; tap < kTaps; ++tap) {
      const Vec pixel(pixels[tap][position]);
#pragma GCC unroll 4
      for (int v = 0; v < vector_count; ++v) {
        sums[tap][v] = at::vec::fmadd(pixel, grad[v], sums[tap][v]);
      }
    }
  }

  const bool accumulate = args.accumulate || tile.first_position > 0;
  // With constant bounds, a full tile is stored without branches.
  constexpr int64_t kChannels = int64_t{vector_count} * Vec::size();
  if (taps == kTaps && tile.channels == kChannels) {
    store_sums(sums, kTaps, kChannels, accumulate, out, out_stride);
  } else {
    store_sums(sums, taps, tile.channels, accumulate, out, out_stride);
  }
}

template <int vector_count, typename T>
void correlate_channels(const CorrelationArgs<T>& args, int64_t first_channel, int64_t channels) {
  constexpr int64_t kWidth = int64_t{vector_count} * Vectorized<T>::size();
  if constexpr (vector_count > 1) {
    if (channels <= kWidth / 2) {
      correlate_channels<vector_count / 2>(args, first_channel, channels);
      return;
    }
  }
  const int64_t positions = std::ssize(args.positions);
  alignas(64) std::array<T, kPositionBlock * kWidth> grads;
  if (channels < kWidth) {
    grads.fill(0);
  }
  for (int64_t first = 0; first < positions; first += kPositionBlock) {
    Tile tile{.first_tap = 0,
              .first_channel = first_channel,
              .channels = channels,
              .first_position = first,
              .positions = std::min(kPositionBlock, positions - first)};
    at::vec::transpose_mxn<T>(args.output_grad + (first_channel * positions) + first, positions,
                              grads.data(), kWidth, static_cast<int>(channels),
                              static_cast<int>(tile.positions));
    for (; tile.first_tap < std::ssize(args.taps); tile.first_tap += kTileTaps<vector_count>) {
      correlate_tile<vector_count>(args, tile, grads.data());
    }
  }
}

// For too few channels to fill a vector, as in a depthwise layer. With the gradients scattered to
// their positions' offsets in the image, each tap is one dot product of two contiguous ranges.
template <typename T>
void correlate_along_positions(const CorrelationArgs<T>& args, int64_t channel) {
  using Vec = Vectorized<T>;
  constexpr int kTaps = 9;
  for (const T* grad = args.output_grad + (channel * std::ssize(args.positions));
       const int64_t position : args.positions) {
    args.scattered_grad[position] = *grad++;
  }
  const int64_t length = args.positions.back() + 1;
  const int64_t taps = std::ssize(args.taps);
  for (int64_t first = 0; first < taps; first += kTaps) {
    std::array<Vec, kTaps> sums;
    sums.fill(Vec(0));
    const auto add = [&](const auto& load) {
      const Vec grad = load(args.scattered_grad);
#pragma GCC unroll 9
      for (int tap = 0; tap < kTaps; ++tap) {
        const T* pixels = args.image + args.taps[std::min(first + tap, taps - 1)];
        sums[tap] = at::vec::fmadd(load(pixels), grad, sums[tap]);
      }
    };
    int64_t i = 0;
    for (; i + Vec::size() <= length; i += Vec::size()) {
      add([i](const T* values) { return Vec::loadu(values + i); });
    }
    if (const int64_t remainder = length - i; remainder > 0) {
      add([i, remainder](const T* values) { return Vec::loadu(values + i, remainder); });
    }
#pragma GCC unroll 9
    for (int tap = 0; tap < kTaps; ++tap) {
      if (first + tap < taps) {
        T& out = args.weight_grad[((first + tap) * args.channels) + channel];
        out = (args.accumulate ? out : 0) + at::vec::vec_reduce_all<T>(std::plus<>(), sums[tap]);
      }
    }
  }
}

}  // namespace

template <Isa isa, typename T>
void correlate(const CorrelationArgs<T>& args) {
  constexpr int64_t kWidth = int64_t{kMaxVectors} * Vectorized<T>::size();
  if (args.channels <= 2) {
    for (int64_t channel = 0; channel < args.channels; ++channel) {
      correlate_along_positions(args, channel);
    }
    return;
  }
  for (int64_t channel = 0; channel < args.channels; channel += kWidth) {
    correlate_channels<kMaxVectors>(args, channel, std::min(kWidth, args.channels - channel));
  }
}

template void correlate<kCompiledIsa, float>(const CorrelationArgs<float>&);
template void correlate<kCompiledIsa, double>(const CorrelationArgs<double>&);

}  // namespace torchlot::cpu
