#include "torch_ext/rows.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/empty.h>

#include <limits>
#include <ranges>

#include "csrc/check.h"
#include "torch_ext/backend.h"

namespace torchlot {
namespace {

// Tensors whose rows are each dense in memory. The kernels are independent of the element order
// within a row, so a transposed or channels-last gradient is read in place.
struct PackedRows {
  explicit PackedRows(at::TensorList originals, const std::optional<at::Tensor>& row_mask = {})
      : mask(row_mask ? row_mask->contiguous() : at::Tensor()) {
    for (const at::Tensor& original : originals) {
      const bool packed =
          original.size(0) > 0 &&
          (original.is_contiguous() || original.select(0, 0).is_non_overlapping_and_dense());
      const at::Tensor& tensor =
          tensors.emplace_back(packed ? original : original.clone(at::MemoryFormat::Contiguous));
      matrices.push_back({.values = get_float_pointer(tensor),
                          .row_stride = tensor.stride(0),
                          .column_count = c10::multiply_integers(tensor.sizes().slice(1))});
    }
  }

  [[nodiscard]] ExampleBatch get_examples() const {
    return {.arrays = matrices,
            .example_count = tensors.front().size(0),
            .mask = mask.defined() ? mask.const_data_ptr<bool>() : nullptr};
  }

  // Each sum has the sizes and strides of one row of its tensor.
  std::vector<at::Tensor> allocate_sums() {
    std::vector<at::Tensor> sums;
    for (auto&& [tensor, matrix] : std::views::zip(tensors, matrices)) {
      const at::Tensor sum = allocate_uninitialized(
          {matrix.column_count}, tensor.options().dtype(widen_type(tensor.scalar_type())));
      sum.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes().slice(1),
                                                       tensor.strides().slice(1));
      matrix.sum = sums.emplace_back(sum).data_ptr();
    }
    return sums;
  }

  at::Tensor mask;
  std::vector<at::Tensor> tensors;
  std::vector<RowMatrix> matrices;
};

}  // namespace

at::ScalarType widen_type(at::ScalarType type) {
  return type == at::kDouble ? at::kDouble : at::kFloat;
}

double get_epsilon(at::ScalarType type) {
  return type == at::kDouble ? std::numeric_limits<double>::epsilon()
                             : std::numeric_limits<float>::epsilon();
}

double get_max_epsilon(at::TensorList tensors) {
  double epsilon = 0;
  for (const at::Tensor& tensor : tensors) {
    epsilon = std::max(epsilon, get_epsilon(tensor.scalar_type()));
  }
  return epsilon;
}

void check_floating_point(const at::Tensor& tensor, std::string_view name) {
  const at::ScalarType type = tensor.scalar_type();
  check_argument(
      type == at::kFloat || type == at::kDouble || type == at::kHalf || type == at::kBFloat16,
      "{} has type {}: use float64, float32, float16 or bfloat16", name, c10::toString(type));
  check_supported_tensor(tensor, name);
}

at::Tensor materialize_tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return tensor;
  }
  if (tensor.layout() != at::kStrided) {
    return tensor.to_dense();
  }
  return tensor._is_zerotensor() || tensor.is_neg() ? tensor.clone() : tensor;
}

AnyFloatPointer get_float_pointer(const at::Tensor& tensor) {
  TORCH_INTERNAL_ASSERT(!tensor.is_neg(),
                        "kernels ignore the negative bit: call materialize_tensor first");
  return AT_DISPATCH_FLOATING_TYPES_AND2(
      at::kHalf, at::kBFloat16, tensor.scalar_type(), "get_float_pointer",
      [&] { return AnyFloatPointer(tensor.data_ptr<scalar_t>()); });
}

at::Tensor compute_row_norms(at::TensorList tensors, const std::optional<at::Tensor>& mask) {
  const PackedRows packed(tensors, mask);
  at::Tensor norms =
      at::empty({tensors.front().size(0)}, tensors.front().options().dtype(at::kDouble));
  run_kernel(norms.device(), &Backend::compute_row_norms, packed.get_examples(),
             norms.data_ptr<double>());
  return norms;
}

std::vector<at::Tensor> compute_weighted_row_sums(at::TensorList tensors,
                                                  const at::Tensor& weights) {
  PackedRows packed(tensors);
  std::vector<at::Tensor> sums = packed.allocate_sums();
  run_kernel(weights.device(), &Backend::compute_weighted_row_sums, packed.get_examples(),
             weights.const_data_ptr<double>());
  return sums;
}

std::vector<at::Tensor> compute_clipped_row_sums(at::TensorList tensors,
                                                 const std::optional<at::Tensor>& mask,
                                                 ClipLimit limit) {
  PackedRows packed(tensors, mask);
  std::vector<at::Tensor> sums = packed.allocate_sums();
  run_kernel(tensors.front().device(), &Backend::compute_clipped_row_sums, packed.get_examples(),
             limit);
  return sums;
}

}  // namespace torchlot
