// The per-example weight gradients of a convolution.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

namespace torchlot::cpu {

// One spatial axis. A convolution in fewer than three dimensions leaves the leading axes at these
// defaults.
struct ConvAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  [[nodiscard]] int64_t get_window_size() const { return ((kernel - 1) * dilation) + 1; }
  // A transposed convolution's output, which is the input here, can end before the last window
  // does.
  [[nodiscard]] int64_t get_padded_input_size() const {
    return std::max(input + (2 * padding), ((output - 1) * stride) + get_window_size());
  }
};

struct ConvShape {
  int64_t examples;
  int64_t images_per_example;
  int64_t groups;
  int64_t in_channels;   // in one group
  int64_t out_channels;  // in one group
  std::array<ConvAxis, 3> axes;
};

// All three arrays are contiguous, and T is float or double.
//   input        [examples, images, groups, in_channels, input...]
//   output_grad  [examples, images, groups, out_channels, output...]
//   weight_grad  [examples, groups, in_channels, kernel..., out_channels]
template <typename T>
void compute_conv_example_grads(const ConvShape& shape, const T* input, const T* output_grad,
                                T* weight_grad);

// The input values that each output position reads, for a convolution with one group.
//   patches      [examples, images, output..., in_channels, kernel...]
template <typename T>
void extract_conv_patches(const ConvShape& shape, const T* input, T* patches);

// The dot product of two patches is the sum, over taps, of their pixels' dot products. So the patch
// Gram matrix follows from the pixel Gram matrix, with one rounding per tap after the first.
// Requires one image per example.
//   pixel_grams  [examples, input..., input...]
//   patch_grams  [examples, output..., output...]
void compute_conv_patch_grams(const ConvShape& shape, const float* pixel_grams, float* patch_grams);

}  // namespace torchlot::cpu
