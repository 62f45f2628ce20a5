#include "torch_ext/clipping/example_grads.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "torch_ext/clipping/products.h"
#include "torch_ext/clipping/sparse_rows.h"
#include "torch_ext/clipping/tiled_products.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

c10::DimVector prepend_batch_size(int64_t examples, at::IntArrayRef shape) {
  c10::DimVector batched{examples};
  batched.append(shape.begin(), shape.end());
  return batched;
}

at::Tensor pad_slice(const at::Tensor& slice, int64_t dim, int64_t start, int64_t step,
                     int64_t size) {
  c10::DimVector shape(slice.sizes());
  shape[dim] = size;
  at::Tensor padded_dims = slice.new_zeros(shape);
  padded_dims.slice(dim, start, start + (slice.size(dim) * step), step).copy_(slice);
  return padded_dims;
}

}  // namespace

at::Tensor widen_tensor(const at::Tensor& tensor) {
  const at::ScalarType type = widen_type(tensor.scalar_type());
  return type == tensor.scalar_type() ? tensor : tensor.to(type);
}

ExampleGrads ExampleGrads::dense(const at::Tensor& values) {
  return {Form::kDense, {}, values, values.sizes().slice(1)};
}

ExampleGrads ExampleGrads::outer_products(const at::Tensor& left, const at::Tensor& right,
                                          at::IntArrayRef shape) {
  if (multiplies_in_bfloat16(left) && multiplies_in_bfloat16(right)) {
    return {Form::kOuterProducts, left, right, shape};
  }
  return {Form::kOuterProducts, widen_tensor(left), widen_tensor(right), shape};
}

ExampleGrads ExampleGrads::sparse_rows(const at::Tensor& rows, const at::Tensor& values,
                                       at::IntArrayRef shape) {
  return {Form::kSparseRows, rows, widen_tensor(values), shape};
}

ExampleGrads ExampleGrads::recomputed(TiledProducts products, at::IntArrayRef shape) {
  ExampleGrads grads(Form::kRecomputed, {}, {}, shape);
  grads.tiled_products_ = std::make_shared<const TiledProducts>(std::move(products));
  return grads;
}

ExampleGrads ExampleGrads::convolution(const at::Tensor& left, const at::Tensor& images,
                                       Unfolding unfolding, at::IntArrayRef shape) {
  ExampleGrads grads(Form::kOuterProducts, left, images, shape);
  grads.unfolding_ = std::make_shared<const Unfolding>(std::move(unfolding));
  return grads;
}

ExampleGrads ExampleGrads::deferred(std::function<ExampleGrads()> compute, at::IntArrayRef shape) {
  ExampleGrads grads(Form::kDense, {}, {}, shape);
  grads.compute_ = std::move(compute);
  return grads;
}

ExampleGrads ExampleGrads::materialize() const {
  if (compute_) {
    return compute_();
  }
  if (tiled_products_) {
    return dense(tiled_products_->compute_values());
  }
  return unfolding_ ? outer_products(left_, unfolding_->extract_patches(right_), shape_) : *this;
}

int64_t ExampleGrads::get_right_width() const {
  return unfolding_ ? unfolding_->patch_size : right_.size(2);
}

at::Tensor ExampleGrads::compute_right_gram() const {
  return unfolding_ ? unfolding_->compute_patch_grams(right_) : compute_gram(right_);
}

at::Tensor ExampleGrads::left() const {
  return form_ == Form::kOuterProducts ? widen_tensor(left_) : left_;
}

at::Tensor ExampleGrads::right() const { return widen_tensor(right_); }

ExampleGrads ExampleGrads::clone() const {
  if (tiled_products_) {
    return recomputed(tiled_products_->clone(), shape_);
  }
  ExampleGrads copy = unfolding_ ? *this : materialize();
  // Dense values are computed from gradients, which no other code holds.
  if (copy.form_ != Form::kDense) {
    copy.left_ = left_.clone();
    copy.right_ = right_.clone();
  }
  return copy;
}

ExampleGrads ExampleGrads::densify_if_smaller() const {
  const int64_t rows = left_.size(1);
  // The cost of Gram matrices grows with the square of the row count, and so does their error.
  const int64_t weight = is_long_bfloat16_factor(left_) ? 2 : 1;
  if (prefers_dense(weight * rows, left_.size(2), right_.size(2))) {
    return dense(at::bmm(left_.mT(), right_).view(prepend_batch_size(right_.size(0), shape_)));
  }
  return {form_, make_rows_contiguous(left_), make_rows_contiguous(right_), shape_};
}

at::Tensor ExampleGrads::to_dense() const {
  if (form_ == Form::kDense) {
    return right();
  }
  const c10::DimVector shape = prepend_batch_size(right_.size(0), shape_);
  if (form_ == Form::kOuterProducts) {
    return at::bmm(left().transpose(1, 2), right()).view(shape);
  }
  const at::Tensor values = right_.new_zeros(shape);
  add_sparse_rows_to(values);
  return values;
}

void ExampleGrads::add_sparse_rows_to(const at::Tensor& values) const {
  const at::Tensor matrix = values.view({-1, right_.size(2)});
  const at::Tensor example_indices = at::arange(left_.size(0), left_.options()).unsqueeze(1);
  add_to_rows(matrix, left_.add(example_indices, matrix.size(0) / left_.size(0)).flatten(),
              right_.flatten(0, 1).to(values.scalar_type()));
}

ExampleGrads ExampleGrads::select_example(int64_t index) const {
  const auto select = [index](const at::Tensor& tensor) {
    const at::Tensor row = tensor.narrow(0, index, 1);
    return row.is_floating_point() ? row.to(at::kDouble) : row;
  };
  return {form_, left_.defined() ? select(left_) : left_,
          unfolding_ ? unfolding_->extract_patches(select(right_)) : select(right_), shape_};
}

ExampleGrads ExampleGrads::reshape(at::IntArrayRef shape) const {
  if (shape == this->shape()) {
    return *this;
  }
  if (form_ == Form::kDense) {
    return dense(right_.reshape(prepend_batch_size(right_.size(0), shape)));
  }
  return {form_, left_, right_, shape};
}

ExampleGrads ExampleGrads::permute(at::IntArrayRef dims) const {
  c10::DimVector shape;
  c10::DimVector order;  // of the dimensions longer than 1, which alone move elements
  for (const int64_t dim : dims) {
    shape.push_back(shape_[dim]);
    if (shape_[dim] > 1) {
      order.push_back(dim);
    }
  }
  auto* const unsorted = std::ranges::is_sorted_until(order);
  if (unsorted == order.end()) {
    return reshape(shape);
  }
  const bool is_matrix_transpose =
      std::is_sorted(unsorted, order.end()) && order.back() < order.front();
  if (form_ == Form::kOuterProducts && is_matrix_transpose &&
      c10::multiply_integers(this->shape().slice(order.front())) == right_.size(2)) {
    return {form_, right_, left_, shape};
  }
  c10::DimVector batched{0};
  for (const int64_t dim : dims) {
    batched.push_back(dim + 1);
  }
  return dense(to_dense().permute(batched));
}

ExampleGrads ExampleGrads::scale(const at::Scalar& factor) const {
  return factor.toDouble() == 1 ? *this : ExampleGrads(form_, left(), right() * factor, shape_);
}

ExampleGrads ExampleGrads::multiply(const at::Tensor& factor) const {
  if (factor.numel() == 1) {
    // A Python number has no dimensions, and cannot be reshaped under a dispatch mode.
    return {form_, left(), right() * (factor.dim() == 0 ? factor : factor.reshape({})), shape_};
  }
  return dense(to_dense() * factor);
}

ExampleGrads ExampleGrads::sum_to(at::IntArrayRef shape) const {
  if (c10::multiply_integers(shape) == c10::multiply_integers(shape_)) {
    return reshape(shape);
  }
  c10::DimVector dims;
  for (int64_t dim = 0, added_dims = std::ssize(shape_) - std::ssize(shape);
       dim < std::ssize(shape_); ++dim) {
    if (dim < added_dims || shape[dim - added_dims] == 1) {
      dims.push_back(dim + 1);
    }
  }
  const at::Tensor stored = form_ == Form::kDense ? right_ : to_dense();
  return dense(stored.sum(dims, /*keepdim=*/false, widen_type(stored.scalar_type())))
      .reshape(shape);
}

ExampleGrads ExampleGrads::embed_slice(int64_t dim, int64_t start, int64_t step,
                                       int64_t size) const {
  if (size == shape_[dim]) {
    return *this;
  }
  c10::DimVector shape = shape_;
  shape[dim] = size;
  if (form_ == Form::kOuterProducts && shape.size() == 2 && right_.size(2) == shape_[1]) {
    return {form_, dim == 0 ? pad_slice(left_, 2, start, step, size) : left_,
            dim == 1 ? pad_slice(right_, 2, start, step, size) : right_, shape};
  }
  return dense(pad_slice(to_dense(), dim + 1, start, step, size));
}

}  // namespace torchlot::clipping
