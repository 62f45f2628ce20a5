#include "csrc/kernels/cpu/conv_grad.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <ranges>
#include <vector>

#include "csrc/kernels/cpu/conv_grad_simd.h"

namespace torchlot::cpu {
namespace {

struct GridAxis {
  int64_t count;
  int64_t step;
};

// The offsets of every point of a grid, in row-major order.
std::vector<int64_t> compute_grid_offsets(int64_t origin, const std::vector<GridAxis>& axes) {
  std::vector<int64_t> offsets{origin};
  for (const GridAxis& axis : axes) {
    std::vector<int64_t> expanded;
    expanded.reserve(offsets.size() * axis.count);
    for (const int64_t offset : offsets) {
      for (int64_t i = 0; i < axis.count; ++i) {
        expanded.push_back(offset + (i * axis.step));
      }
    }
    offsets = std::move(expanded);
  }
  return offsets;
}

// The element offsets within one group of one padded image.
struct PaddedLayout {
  explicit PaddedLayout(const ConvShape& shape) : line_length(shape.axes.back().input) {
    std::vector<GridAxis> tap_axes;
    std::vector<GridAxis> position_axes;
    std::vector<GridAxis> input_axes;
    int64_t origin = 0;
    for (const ConvAxis& axis : std::views::reverse(shape.axes)) {
      tap_axes.insert(tap_axes.begin(), {.count = axis.kernel, .step = axis.dilation * size});
      position_axes.insert(position_axes.begin(),
                           {.count = axis.output, .step = axis.stride * size});
      input_axes.insert(input_axes.begin(), {.count = axis.input, .step = size});
      origin += axis.padding * size;
      size *= axis.get_padded_input_size();
    }
    const GridAxis channels{.count = shape.in_channels, .step = size};
    size *= shape.in_channels;
    tap_axes.insert(tap_axes.begin(), channels);
    input_axes.insert(input_axes.begin(), channels);
    input_axes.pop_back();
    taps = compute_grid_offsets(0, tap_axes);
    positions = compute_grid_offsets(0, position_axes);
    input_lines = compute_grid_offsets(origin, input_axes);
  }

  // Returns image `image_index` of `input`, padded. `scratch` must start empty, and be used with
  // this layout only.
  template <typename T>
  const T* load_image(const T* input, int64_t image_index, std::vector<T>& scratch) const {
    const int64_t input_size = std::ssize(input_lines) * line_length;
    const T* pixels = input + (image_index * input_size);
    if (size == input_size) {
      return pixels;
    }
    scratch.resize(size);
    copy_with_padding(pixels, scratch.data());
    return scratch.data();
  }

  // Does not write the padding elements of `padded`.
  template <typename T>
  void copy_with_padding(const T* pixels, T* padded) const {
    // Lines are short, and a call to memcpy for each would cost more than the copy.
    constexpr int64_t kStep = 4;
    for (const int64_t line : input_lines) {
      int64_t i = 0;
      for (; i + kStep <= line_length; i += kStep) {
        std::memcpy(padded + line + i, pixels + i, kStep * sizeof(T));
      }
      for (const int64_t last = std::min(i + kStep - 1, line_length); i < last; ++i) {
        padded[line + i] = pixels[i];
      }
      pixels += line_length;
    }
  }

  int64_t line_length;
  int64_t size = 1;
  std::vector<int64_t> taps;
  std::vector<int64_t> positions;
  std::vector<int64_t> input_lines;
};

}  // namespace

template <typename T>
void compute_conv_example_grads(const ConvShape& shape, const T* input, const T* output_grad,
                                T* weight_grad) {
  const PaddedLayout layout(shape);
  const int64_t output_size = std::ssize(layout.positions) * shape.out_channels;
  const int64_t weight_size = std::ssize(layout.taps) * shape.out_channels;

  at::parallel_for(0, shape.examples * shape.groups, 1, [&](int64_t begin, int64_t end) {
    std::vector<T> scratch;
    std::vector<T> scattered_grad(layout.positions.back() + 1);
    for (int64_t task = begin; task < end; ++task) {
      for (int64_t image = 0; image < shape.images_per_example; ++image) {
        const int64_t row = (task / shape.groups * shape.images_per_example) + image;
        const int64_t image_index = (row * shape.groups) + (task % shape.groups);
        const CorrelationArgs<T> args{.image = layout.load_image(input, image_index, scratch),
                                      .taps = layout.taps,
                                      .positions = layout.positions,
                                      .output_grad = output_grad + (image_index * output_size),
                                      .channels = shape.out_channels,
                                      .weight_grad = weight_grad + (task * weight_size),
                                      .accumulate = image > 0,
                                      .scattered_grad = scattered_grad.data()};
        dispatch_isa([&](auto isa) { correlate<isa()>(args); });
      }
    }
  });
}

template <typename T>
void extract_conv_patches(const ConvShape& shape, const T* input, T* patches) {
  const PaddedLayout layout(shape);
  const int64_t image_patches = std::ssize(layout.positions) * std::ssize(layout.taps);
  at::parallel_for(0, shape.examples * shape.images_per_example, 1,
                   [&](int64_t begin, int64_t end) {
                     std::vector<T> scratch;
                     T* out = patches + (begin * image_patches);
                     for (int64_t image_index = begin; image_index < end; ++image_index) {
                       const T* image = layout.load_image(input, image_index, scratch);
                       for (const int64_t position : layout.positions) {
                         for (const int64_t tap : layout.taps) {
                           *out++ = image[position + tap];
                         }
                       }
                     }
                   });
}

void compute_conv_patch_grams(const ConvShape& shape, const float* pixel_grams,
                              float* patch_grams) {
  // Each row of the pixel Gram matrix is a single-channel image.
  ConvShape single_channel = shape;
  single_channel.in_channels = 1;
  const PaddedLayout layout(single_channel);
  const int64_t pixels = std::ssize(layout.input_lines) * layout.line_length;
  const int64_t positions = std::ssize(layout.positions);
  at::parallel_for(0, shape.examples, 1, [&](int64_t begin, int64_t end) {
    std::vector<float> padded(layout.size * layout.size);
    std::vector<float> sums(layout.positions.back() + 1);
    const float* row = pixel_grams + (begin * pixels * pixels);
    float* out = patch_grams + (begin * positions * positions);
    for (int64_t example = begin; example < end; ++example) {
      for (const int64_t line : layout.input_lines) {
        for (int64_t pixel = line; pixel < line + layout.line_length; ++pixel, row += pixels) {
          layout.copy_with_padding(row, &padded[pixel * layout.size]);
        }
      }
      for (const int64_t position : layout.positions) {
        std::ranges::fill(sums, 0);
        for (const int64_t tap : layout.taps) {
          const float* shifted = &padded[((position + tap) * layout.size) + tap];
          for (size_t i = 0; i < sums.size(); ++i) {
            sums[i] += shifted[i];
          }
        }
        out = std::ranges::transform(layout.positions, out, [&](int64_t i) { return sums[i]; }).out;
      }
    }
  });
}

template void extract_conv_patches(const ConvShape&, const float*, float*);
template void extract_conv_patches(const ConvShape&, const double*, double*);
template void compute_conv_example_grads(const ConvShape&, const float*, const float*, float*);
template void compute_conv_example_grads(const ConvShape&, const double*, const double*, double*);

}  // namespace torchlot::cpu
