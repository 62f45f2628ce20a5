// Per-example weight gradients by the GPU kernel of csrc/kernels/example_products.h.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "csrc/kernels/cpu/conv_grad.h"
#include "csrc/kernels/example_products.h"

namespace torchlot::clipping {

class TiledProducts {
 public:
  // Whether the kernel can take this operand, whose dimensions from `image_dim` are one image.
  static bool supports_operand(const at::Tensor& tensor, int64_t image_dim);

  // left [B, T, m] and right [B, T, n], for a weight of `shape`.
  TiledProducts(const at::Tensor& left, const at::Tensor& right, at::IntArrayRef shape);
  // A convolution with one group. Both tensors are [B, images per example, channels, spatial...].
  TiledProducts(const cpu::ConvShape& convolution, const at::Tensor& grads,
                const at::Tensor& images, at::IntArrayRef shape);

  // Copies the operands.
  [[nodiscard]] TiledProducts clone() const;

  // Whether the per-example gradients would take more memory than the operands do.
  [[nodiscard]] bool exceeds_operand_size() const;

  // Returns [B, *shape] in float32.
  [[nodiscard]] at::Tensor compute_values() const;
  // Returns float64 rows that have the same norms as the examples' gradients.
  [[nodiscard]] at::Tensor compute_partial_norms() const;
  // `sum` may be undefined. `factors` holds one for each example, on the device.
  void add_weighted_sum(at::Tensor& sum, const double* factors) const;

 private:
  void run(const ExampleProducts& job) const;
  // Views values, whose last dimension is one gradient in the kernel's layout, with `shape_`.
  [[nodiscard]] at::Tensor view_as_weight(const at::Tensor& values) const;
  [[nodiscard]] int64_t count_elements() const { return c10::multiply_integers(shape_); }

  at::Tensor left_;
  at::Tensor right_;
  c10::DimVector shape_;
  std::optional<cpu::ConvShape> convolution_;  // whose gradients the kernel stores channels-last
  ExampleProducts job_;
};

}  // namespace torchlot::clipping
