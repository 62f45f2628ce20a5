#include "torch_ext/clipping/example_mapping.h"

#include <ATen/ATen.h>
#include <c10/util/accumulate.h>

#include "torch_ext/clipping/privacy_error.h"

namespace torchlot::clipping {
namespace {

// Views `vector` so that it broadcasts to `tensor` along `dim`.
at::Tensor view_along_dim(int64_t dim, const at::Tensor& vector, const at::Tensor& tensor) {
  c10::DimVector shape(tensor.dim() - dim, 1);
  shape.front() = vector.numel();
  return vector.view(shape);
}

}  // namespace

ExampleAxis ExampleAxis::from_example_indices(int64_t dim, const at::Tensor& example_indices,
                                              int64_t example_count) {
  const auto [sorted, order] =
      example_indices.sort(/*stable=*/true, /*dim=*/0, /*descending=*/false);
  const at::Tensor starts =
      at::searchsorted(sorted, at::arange(example_count + 1, example_indices.options()));
  const int64_t max_row_count = std::max<int64_t>(starts.diff().max().item<int64_t>(), 1);
  const at::Tensor positions =
      starts.slice(0, 0, -1).unsqueeze(1) + at::arange(max_row_count, example_indices.options());
  const at::Tensor row_indices = order.take(positions.clamp_max(example_indices.numel() - 1))
                                     .masked_fill(positions >= starts.slice(0, 1).unsqueeze(1), -1);
  return {.dim = dim, .run_length = 1, .example_count = example_count, .row_indices = row_indices};
}

at::Tensor ExampleAxis::split_by_example(const at::Tensor& tensor) const {
  if (row_indices.defined()) {
    validate_unassigned_rows(tensor);
    const at::Tensor rows = row_indices.flatten().to(tensor.device());
    return tensor.index_select(dim, rows.clamp_min(0))
        .masked_fill_(view_along_dim(dim, rows < 0, tensor), 0)
        .unflatten(dim, row_indices.sizes())
        .movedim(dim, 0);
  }
  // The usual batch-first layout takes one view operator instead of three.
  if (dim == 0 && tensor.size(0) == period()) {
    c10::DimVector shape(tensor.sizes());
    shape.front() = run_length;
    shape.insert(shape.begin(), example_count);
    return tensor.view(shape);
  }
  return tensor.unflatten(dim, {tensor.size(dim) / period(), example_count, run_length})
      .movedim(dim + 1, 0)
      .flatten(dim + 1, dim + 2);
}

void ExampleAxis::validate_unassigned_rows(const at::Tensor& tensor) const {
  if (unassigned_rows.defined() && tensor.is_floating_point() &&
      !tensor.index_select(dim, unassigned_rows.to(tensor.device()))
           .isfinite()
           .all()
           .item<bool>()) {
    throw InseparableError(
        "The batch has non-finite rows that the autograd graph does not assign to an example. Pass "
        "this batch one example at a time, as DPTrainer does.");
  }
}

at::Tensor ExampleAxis::get_example_indices(int64_t row_count, at::Device device) const {
  const auto options = at::TensorOptions(at::kLong).device(device);
  if (!row_indices.defined()) {
    return at::arange(row_count, options).div(run_length, "floor").remainder(example_count);
  }
  // Padding entries (-1) write to an extra leading element.
  const at::Tensor examples =
      at::arange(example_count, options).unsqueeze(1).expand_as(row_indices);
  return at::full({row_count + 1}, -1, options)
      .scatter_(0, row_indices.flatten().to(device) + 1, examples.flatten())
      .slice(0, 1);
}

at::Tensor ExampleAxis::mask_other_examples(int64_t example_index, const at::Tensor& tensor) const {
  const at::Tensor is_other_example =
      get_example_indices(tensor.size(dim), tensor.device()) != example_index;
  return tensor.masked_fill(view_along_dim(dim, is_other_example, tensor), 0);
}

ExampleMapping ExampleMapping::from_axis(const ExampleAxis& axis, at::IntArrayRef shape) {
  if (axis.dim < 0 || axis.dim >= std::ssize(shape) || shape[axis.dim] % axis.period() != 0) {
    return {};
  }
  return {.stride = axis.run_length * c10::multiply_integers(shape.slice(axis.dim + 1))};
}

std::optional<ExampleAxis> ExampleMapping::find_axis(at::IntArrayRef shape,
                                                     int64_t example_count) const {
  if (!stride) {
    return std::nullopt;
  }
  int64_t run_length = *stride;
  for (int64_t dim = std::ssize(shape) - 1; dim >= 0; --dim) {
    if (shape[dim] % (run_length * example_count) == 0) {
      return ExampleAxis{.dim = dim, .run_length = run_length, .example_count = example_count};
    }
    if (run_length % shape[dim] != 0) {
      break;
    }
    run_length /= shape[dim];
  }
  return std::nullopt;
}

ExampleMapping ExampleMapping::intersect(const ExampleMapping& other) const {
  return {.stride = stride == other.stride ? stride : std::nullopt,
          .single_example = single_example == other.single_example ? single_example : std::nullopt};
}

}  // namespace torchlot::clipping
