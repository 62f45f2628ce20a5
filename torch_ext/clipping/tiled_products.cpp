#include "torch_ext/clipping/tiled_products.h"

#include <ATen/ATen.h>

#include "torch_ext/backend.h"
#include "torch_ext/clipping/products.h"

namespace torchlot::clipping {
namespace {

bool allows_tf32(at::Float32Op operation) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, operation) ==
         at::Float32Precision::TF32;
}

// Returns [B, images, pixels, channels]. A copy pays off if it lets the kernel load whole vectors.
at::Tensor to_pixel_rows(const at::Tensor& images) {
  at::Tensor rows = images.flatten(3).mT();
  const bool fills_vectors = rows.size(3) * rows.element_size() % 16 == 0;
  if (fills_vectors) {
    const at::Tensor copy = make_rows_contiguous(rows);
    return TiledProducts::supports_operand(copy, 2) ? copy : copy.contiguous();
  }
  return rows;
}

// `rows` is [B, images, pixels, channels].
Patches describe_matrix(const at::Tensor& rows) {
  const auto pixels = static_cast<int>(rows.size(2));
  const auto get_stride = [&](int64_t dim) { return rows.size(dim) > 1 ? rows.stride(dim) : 0; };
  Patches patches{.data = rows.const_data_ptr(),
                  .example_stride = get_stride(0),
                  .image_stride = get_stride(1),
                  .channels = static_cast<int>(rows.size(3)),
                  .channel_stride = static_cast<int>(get_stride(3))};
  patches.axes.back() = {
      .input = pixels, .output = pixels, .input_stride = static_cast<int>(get_stride(2))};
  return patches;
}

Patches describe_patches(const cpu::ConvShape& convolution, const at::Tensor& rows) {
  Patches patches = describe_matrix(rows);
  int64_t stride = patches.axes.back().input_stride;
  for (size_t i = patches.axes.size(); i-- > 0;) {
    const cpu::ConvAxis& axis = convolution.axes[i];
    patches.axes[i] = {.input = static_cast<int>(axis.input),
                       .output = static_cast<int>(axis.output),
                       .kernel = static_cast<int>(axis.kernel),
                       .stride = static_cast<int>(axis.stride),
                       .padding = static_cast<int>(axis.padding),
                       .dilation = static_cast<int>(axis.dilation),
                       .input_stride = static_cast<int>(stride)};
    stride *= axis.input;
  }
  return patches;
}

}  // namespace

bool TiledProducts::supports_operand(const at::Tensor& tensor, int64_t image_dim) {
  int64_t extent = 0;
  for (int64_t dim = image_dim; dim < tensor.dim(); ++dim) {
    extent += (tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return tensor.scalar_type() != at::kDouble && tensor.numel() > 0 &&
         std::max(extent, c10::multiply_integers(tensor.sizes().slice(image_dim))) <
             Patches::kMaxImageElements;
}

TiledProducts::TiledProducts(const at::Tensor& left, const at::Tensor& right, at::IntArrayRef shape)
    : left_(left.unsqueeze(1)),
      right_(right.unsqueeze(1)),
      shape_(shape),
      job_{.type = left.scalar_type(),
           .allows_tf32 = allows_tf32(at::Float32Op::MATMUL),
           .examples = left.size(0),
           .images_per_example = 1,
           .left = describe_matrix(left_),
           .right = describe_matrix(right_)} {}

TiledProducts::TiledProducts(const cpu::ConvShape& convolution, const at::Tensor& grads,
                             const at::Tensor& images, at::IntArrayRef shape)
    : left_(to_pixel_rows(grads)),
      right_(to_pixel_rows(images)),
      shape_(shape),
      convolution_(convolution),
      job_{.type = grads.scalar_type(),
           .allows_tf32 = at::globalContext().userEnabledCuDNN()
                              ? allows_tf32(at::Float32Op::CONV)
                              : allows_tf32(at::Float32Op::MATMUL),
           .examples = grads.size(0),
           .images_per_example = grads.size(1),
           .left = describe_matrix(left_),
           .right = describe_patches(convolution, right_)} {}

TiledProducts TiledProducts::clone() const {
  TiledProducts copy = *this;
  copy.left_ = left_.clone();
  copy.right_ = right_.clone();
  copy.job_.left = describe_matrix(copy.left_);
  copy.job_.right =
      convolution_ ? describe_patches(*convolution_, copy.right_) : describe_matrix(copy.right_);
  return copy;
}

bool TiledProducts::exceeds_operand_size() const {
  return job_.examples * count_elements() * sizeof(float) > left_.nbytes() + right_.nbytes();
}

at::Tensor TiledProducts::compute_values() const {
  constexpr int64_t kTargetTaskCount = 1024;
  constexpr int64_t kMinSliceLength = 1024;
  ExampleProducts job = job_;
  const int64_t positions = job.left.count_positions();
  const int64_t slice_count = ceil_div(kTargetTaskCount, job.examples * job.count_tiles());
  job.slice_length =
      static_cast<int>(kMinSliceLength * ceil_div(positions, kMinSliceLength * slice_count));
  job.slice_count = static_cast<int>(ceil_div(positions, job.slice_length));
  job.examples *= job.slice_count;
  const at::Tensor values =
      left_.new_empty({job_.examples, job.slice_count, count_elements()}, at::kFloat);
  job.values = values.data_ptr<float>();
  run(job);
  return view_as_weight(job.slice_count == 1 ? values.squeeze(1) : values.sum(1));
}

at::Tensor TiledProducts::compute_partial_norms() const {
  at::Tensor norms = left_.new_empty(
      {job_.examples, job_.count_tiles() * ExampleProducts::kNormsPerTile}, at::kDouble);
  ExampleProducts job = job_;
  job.partial_norms = norms.data_ptr<double>();
  run(job);
  return norms;
}

void TiledProducts::add_weighted_sum(at::Tensor& sum, const double* factors) const {
  const bool is_in_place = !convolution_ && is_contiguous_of_type(sum, at::kFloat);
  const at::Tensor target = is_in_place ? sum : left_.new_zeros({count_elements()}, at::kFloat);
  ExampleProducts job = job_;
  job.sum = target.data_ptr<float>();
  job.factors = factors;
  run(job);
  if (!is_in_place) {
    accumulate(sum, view_as_weight(target));
  }
}

void TiledProducts::run(const ExampleProducts& job) const {
  DeviceWorkspace workspace(left_.device());
  get_kernels(left_.device()).gpu->compute_example_products(workspace, job);
}

at::Tensor TiledProducts::view_as_weight(const at::Tensor& values) const {
  if (!convolution_) {
    return values.unflatten(-1, shape_);
  }
  c10::DimVector shape = shape_;
  std::rotate(shape.begin() + 1, shape.begin() + 2, shape.end());
  return values.unflatten(-1, shape).movedim(-1, values.dim());
}

}  // namespace torchlot::clipping
