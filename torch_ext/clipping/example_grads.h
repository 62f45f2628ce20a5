#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>

namespace torchlot::clipping {

class TiledProducts;

// A convolution is a linear layer on each position's patch. The patches are several times the size
// of the images, so on the CPU neither the norm nor the weighted sum stores the whole batch's.
struct Unfolding {
  int64_t patch_size;
  // Returns [examples, positions, patch_size].
  std::function<at::Tensor(const at::Tensor& images)> extract_patches;
  // Returns the patches' Gram matrices, with no more error than `compute_gram`.
  std::function<at::Tensor(const at::Tensor& images)> compute_patch_grams;
  // Returns the weight's gradient over the batch. `grads` is [examples, positions, channels].
  std::function<at::Tensor(const at::Tensor& grads, const at::Tensor& images)> compute_weight_grad;
};

// Each example's gradient of one tensor, through one use of it.
//
// In the factored forms the tensor is read as a row-major matrix with n columns, and an example has
// T rows (tokens, pixels or lookups):
//   dense           values [B, *shape]
//   outer products  the sum over t of the outer product of left[b, t] and right[b, t]
//   sparse rows     the sum over t of right[b, t], in matrix row left[b, t]
//   recomputed      a GPU kernel computes the values for the norm, and again for the sum
//
// Half-precision values are stored unchanged where that saves a copy, and are widened when read.
class ExampleGrads {
 public:
  enum class Form : uint8_t { kDense, kOuterProducts, kSparseRows, kRecomputed };

  static ExampleGrads dense(const at::Tensor& values);
  // left [B, T, m], right [B, T, n].
  static ExampleGrads outer_products(const at::Tensor& left, const at::Tensor& right,
                                     at::IntArrayRef shape);
  // rows [B, T] of int64, values [B, T, n].
  static ExampleGrads sparse_rows(const at::Tensor& rows, const at::Tensor& values,
                                  at::IntArrayRef shape);

  // The next three can be added to a parameter. Any other use must `materialize` them first.
  static ExampleGrads recomputed(TiledProducts products, at::IntArrayRef shape);
  // Outer products whose right factor is stored as `images`.
  static ExampleGrads convolution(const at::Tensor& left, const at::Tensor& images,
                                  Unfolding unfolding, at::IntArrayRef shape);
  // Gradients that are larger than the tensors that `compute` holds. They are computed after the
  // backward pass has freed the activations, and so add nothing to its peak memory.
  static ExampleGrads deferred(std::function<ExampleGrads()> compute, at::IntArrayRef shape);

  // Gram matrices cost at most half as much as the gradient itself while the factors are the
  // smaller in memory.
  static bool prefers_dense(int64_t rows, int64_t m, int64_t n) { return m * n <= rows * (m + n); }

  [[nodiscard]] Form form() const { return form_; }
  [[nodiscard]] at::IntArrayRef shape() const { return shape_; }
  [[nodiscard]] at::Tensor left() const;
  // For the dense form, its values.
  [[nodiscard]] at::Tensor right() const;
  [[nodiscard]] const at::Tensor& stored_left() const { return left_; }
  [[nodiscard]] const at::Tensor& stored_right() const { return right_; }

  // For outer products: n, and the right factor's Gram matrices.
  [[nodiscard]] int64_t get_right_width() const;
  [[nodiscard]] at::Tensor compute_right_gram() const;

  // Whether the clip factors scale the left factor of outer products. They scale the smaller one.
  [[nodiscard]] bool scales_left() const { return unfolding_ || left_.size(2) < right_.size(2); }

  [[nodiscard]] const Unfolding* unfolding() const { return unfolding_.get(); }
  [[nodiscard]] const TiledProducts& tiled_products() const { return *tiled_products_; }
  [[nodiscard]] bool is_deferred() const { return static_cast<bool>(compute_); }
  [[nodiscard]] ExampleGrads materialize() const;

  // The result shares no memory with the model's tensors.
  [[nodiscard]] ExampleGrads clone() const;

  // Outer products become dense, in new memory, where that is cheaper than their Gram matrices.
  [[nodiscard]] ExampleGrads densify_if_smaller() const;

  // Returns [B, *shape].
  [[nodiscard]] at::Tensor to_dense() const;

  // Adds sparse rows to contiguous dense values.
  void add_sparse_rows_to(const at::Tensor& values) const;

  // Returns a batch of one, in float64.
  [[nodiscard]] ExampleGrads select_example(int64_t index) const;

  [[nodiscard]] ExampleGrads reshape(at::IntArrayRef shape) const;
  [[nodiscard]] ExampleGrads permute(at::IntArrayRef dims) const;
  [[nodiscard]] ExampleGrads scale(const at::Scalar& factor) const;
  // `factor` broadcasts to `shape()`. The result is dense unless `factor` has one element.
  [[nodiscard]] ExampleGrads multiply(const at::Tensor& factor) const;
  // Returns the gradient of a tensor of this shape that was broadcast to `shape()`.
  [[nodiscard]] ExampleGrads sum_to(at::IntArrayRef shape) const;
  // Returns the gradient of a tensor with `size` indices in `dim`, of which this is a slice.
  [[nodiscard]] ExampleGrads embed_slice(int64_t dim, int64_t start, int64_t step,
                                         int64_t size) const;

 private:
  ExampleGrads(Form form, at::Tensor left, at::Tensor right, at::IntArrayRef shape)
      : form_(form), left_(std::move(left)), right_(std::move(right)), shape_(shape) {}

  Form form_;
  at::Tensor left_;
  at::Tensor right_;
  c10::DimVector shape_;
  std::shared_ptr<const Unfolding> unfolding_;
  std::shared_ptr<const TiledProducts> tiled_products_;
  std::function<ExampleGrads()> compute_;
};

// Converts to float32, unless the tensor is float64.
at::Tensor widen_tensor(const at::Tensor& tensor);

}  // namespace torchlot::clipping
