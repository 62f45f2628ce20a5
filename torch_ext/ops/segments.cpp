#include "torch_ext/ops/segments.h"

#include <ATen/ops/empty.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "csrc/check.h"
#include "torch_ext/backend.h"
#include "torch_ext/ops/dtype_code.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

// Views tensors as matrices, and owns the copies of those whose trailing dimensions cannot be
// flattened.
class MatrixViews {
 public:
  explicit MatrixViews(int64_t column_count) : column_count_(column_count) {}

  Matrix view(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      return {};
    }
    if (tensor.is_contiguous() && !tensor.is_neg()) {
      return {.data = tensor.data_ptr(),
              .type = tensor.scalar_type(),
              .row_stride = column_count_,
              .column_stride = 1};
    }
    const at::Tensor& flat =
        copies_.emplace_back(tensor.resolve_neg().reshape({tensor.size(0), column_count_}));
    return {.data = flat.data_ptr(),
            .type = flat.scalar_type(),
            .row_stride = flat.stride(0),
            .column_stride = flat.stride(1)};
  }

  [[nodiscard]] Segments view_segments(const at::Tensor& offsets, int64_t row_count) const {
    return {.offsets = offsets.const_data_ptr(),
            .is_int64 = offsets.scalar_type() == at::kLong,
            .stride = offsets.stride(0),
            .count = offsets.size(0) - 1,
            .row_count = row_count,
            .column_count = column_count_};
  }

 private:
  int64_t column_count_;
  std::vector<at::Tensor> copies_;
};

at::Tensor allocate_with_row_count(const at::Tensor& like, const c10::SymInt& row_count,
                                   at::ScalarType type) {
  c10::SymDimVector shape(like.sym_sizes());
  shape[0] = row_count;
  const at::TensorOptions options = like.options().dtype(type);
  return like.is_meta() ? at::empty_symint(shape, options)
                        : allocate_uninitialized(C10_AS_INTARRAYREF_SLOW(shape), options);
}

}  // namespace

Reduction parse_reduction(std::string_view name) {
  // In the order of the enumeration.
  constexpr std::array<std::string_view, 9> kNames{"sum",  "mean",      "prod",   "min",   "max",
                                                   "norm", "logsumexp", "argmin", "argmax"};
  const auto* position = std::ranges::find(kNames, name);
  check_argument(position != kNames.end(), "reduce is {:?}: use one of {}", name,
                 fmt::join(kNames, ", "));
  return static_cast<Reduction>(position - kNames.begin());
}

at::Tensor cast_if_lossy(const at::Tensor& data, std::optional<at::ScalarType> dtype) {
  if (!dtype) {
    return data;
  }
  // torch.ops passes any integer for a type.
  const at::ScalarType type = decode_dtype(static_cast<int64_t>(*dtype));
  // Integers are never truncated. A result that overflows is an error instead.
  const bool is_lossy = type == at::kBool || (data.is_floating_point() &&
                                              c10::promoteTypes(data.scalar_type(), type) != type);
  return is_lossy ? data.to(type) : data;
}

ResultAndExtra reduce_segments(const at::Tensor& data, const at::Tensor& offsets,
                               Reduction reduction, const at::Scalar& empty,
                               at::ScalarType result_type, bool with_extra) {
  const c10::SymInt count = offsets.sym_size(0) - 1;
  const at::Tensor output = allocate_with_row_count(data, count, result_type);
  const at::Tensor extra =
      with_extra ? allocate_with_row_count(data, count, widen_type(result_type)) : at::Tensor();
  if (data.is_meta()) {
    return {output, extra};
  }
  MatrixViews matrices(c10::multiply_integers(data.sizes().slice(1)));
  const bool is_floating = c10::isFloatingType(result_type);
  run_kernel(data.device(), &Backend::segment_reduce,
             SegmentReduceArgs{.reduction = reduction,
                               .segments = matrices.view_segments(offsets, data.size(0)),
                               .data = matrices.view(data),
                               .output = matrices.view(output),
                               .extra = matrices.view(extra),
                               .empty_real = is_floating ? empty.toDouble() : 0,
                               .empty_integer = is_floating ? 0 : empty.toLong()});
  return {output, extra};
}

at::Tensor compute_segment_grad(const at::Tensor& result_grad, const at::Tensor& data,
                                const at::Tensor& result, const at::Tensor& extra,
                                const at::Tensor& offsets, Reduction reduction,
                                const c10::SymInt& row_count, at::ScalarType type) {
  at::Tensor data_grad = allocate_with_row_count(result_grad, row_count, type);
  if (data_grad.is_meta()) {
    return data_grad;
  }
  MatrixViews matrices(c10::multiply_integers(result_grad.sizes().slice(1)));
  run_kernel(result_grad.device(), &Backend::segment_grad,
             SegmentGradArgs{.reduction = reduction,
                             .segments = matrices.view_segments(offsets, data_grad.size(0)),
                             .data = matrices.view(data),
                             .result = matrices.view(result),
                             .extra = matrices.view(extra),
                             .result_grad = matrices.view(result_grad),
                             .data_grad = matrices.view(data_grad)});
  return data_grad;
}

}  // namespace torchlot
