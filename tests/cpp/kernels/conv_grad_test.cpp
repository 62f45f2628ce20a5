#include "csrc/kernels/cpu/conv_grad.h"

#include <vector>

#include "tests/cpp/catch.h"

namespace torchlot::cpu {
namespace {

template <typename T>
std::vector<T> make_small_integers(int64_t count) {
  std::vector<T> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = static_cast<T>((i * 5 % 7) - 3);
  }
  return values;
}

// One example of two images, with one input channel and one spatial axis.
template <typename T>
void check_convolution(int64_t channels, int64_t kernel, int64_t positions) {
  const ConvAxis axis{.input = (2 * positions) + kernel - 3,
                      .output = positions,
                      .kernel = kernel,
                      .stride = 2,
                      .padding = 1};
  const ConvShape shape{.examples = 1,
                        .images_per_example = 2,
                        .groups = 1,
                        .in_channels = 1,
                        .out_channels = channels,
                        .axes = {ConvAxis{}, ConvAxis{}, axis}};
  const auto input = make_small_integers<T>(2 * axis.input);
  const auto grads = make_small_integers<T>(2 * channels * positions);

  std::vector<T> expected(kernel * channels);
  for (int64_t i = 0; i < std::ssize(grads); ++i) {
    const int64_t image = i / (channels * positions);
    for (int64_t tap = 0; tap < kernel; ++tap) {
      const int64_t pixel = (i % positions * axis.stride) + tap - axis.padding;
      if (pixel >= 0 && pixel < axis.input) {
        expected[(tap * channels) + (i / positions % channels)] +=
            grads[i] * input[(image * axis.input) + pixel];
      }
    }
  }
  std::vector<T> actual(expected.size(), -1);
  compute_conv_example_grads(shape, input.data(), grads.data(), actual.data());
  REQUIRE(actual == expected);
}

TEST_CASE("convolution gradients are exact on and around every tile edge") {
  for (const int64_t channels : {1, 8, 16, 17, 33, 64, 65, 100}) {
    for (const int64_t kernel : {1, 6, 9}) {
      for (const int64_t positions : {2, 96, 97, 200}) {
        check_convolution<float>(channels, kernel, positions);
        check_convolution<double>(channels, kernel, positions);
      }
    }
  }
}

}  // namespace
}  // namespace torchlot::cpu
