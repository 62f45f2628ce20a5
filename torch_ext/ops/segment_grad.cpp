#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "csrc/check.h"
#include "csrc/kernels/segment_grad_math.h"
#include "torch_ext/ops/dispatch.h"
#include "torch_ext/ops/dtype_code.h"
#include "torch_ext/ops/segments.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

// The kernels index by these shapes, and a saved graph can contain arbitrary arguments.
bool are_shapes_consistent(const at::Tensor& grad, const at::Tensor& data, const at::Tensor& result,
                           const at::Tensor& extra, const at::Tensor& offsets, Reduction reduction,
                           int64_t row_count) {
  const auto has_shape = [&](const at::Tensor& tensor, int64_t count) {
    return tensor.defined() && tensor.device() == offsets.device() && tensor.dim() > 0 &&
           tensor.size(0) == count && tensor.sizes().slice(1) == grad.sizes().slice(1);
  };
  const int64_t segment_count = offsets.numel() - 1;
  const at::ScalarType type = offsets.scalar_type();
  return offsets.dim() == 1 && (type == at::kLong || type == at::kInt) &&
         has_shape(grad, segment_count) &&
         (!reads_data(reduction) ||
          (has_shape(data, row_count) && has_shape(result, segment_count))) &&
         (!reads_extra(reduction) || has_shape(extra, segment_count));
}

// NOLINTBEGIN(performance-unnecessary-value-param): the dispatcher passes a SymInt by value.
at::Tensor segment_grad_kernel(const at::Tensor& result_grad, const std::optional<at::Tensor>& data,
                               const std::optional<at::Tensor>& result,
                               const std::optional<at::Tensor>& extra, const at::Tensor& offsets,
                               std::string_view reduce, c10::SymInt row_count, int64_t type) {
  const Reduction reduction = parse_reduction(reduce);
  const auto [values, reduced, extra_values] = std::array{
      data.value_or(at::Tensor()), result.value_or(at::Tensor()), extra.value_or(at::Tensor())};
  check_floating_point(result_grad, "result_grad");
  check_argument(
      result_grad.is_meta() || are_shapes_consistent(result_grad, values, reduced, extra_values,
                                                     offsets, reduction, row_count.expect_int()),
      "the arguments of _segment_grad do not match one segment_reduce call: only autograd should "
      "call it");
  return compute_segment_grad(result_grad, values, reduced, extra_values, offsets, reduction,
                              row_count, decode_dtype(type));
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

at::Tensor segment_grad(const at::Tensor& result_grad, const std::optional<at::Tensor>& data,
                        const std::optional<at::Tensor>& result,
                        const std::optional<at::Tensor>& extra, const at::Tensor& offsets,
                        std::string_view reduce, c10::SymInt row_count, at::ScalarType type) {
  static const auto op = find_operator<decltype(segment_grad_kernel)>("torchlot::_segment_grad");
  return op.call(result_grad, data, result, extra, offsets, reduce, std::move(row_count),
                 static_cast<int64_t>(type));
}

TORCH_LIBRARY_FRAGMENT(torchlot, library) {
  library.def(
      "_segment_grad(Tensor result_grad, Tensor? data, Tensor? result, Tensor? extra, "
      "Tensor offsets, str reduce, SymInt rows, int dtype) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    library.impl("_segment_grad", key, TORCH_FN(segment_grad_kernel));
  }
  library.impl("_segment_grad", c10::DispatchKey::Autograd,
               torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchlot
