// Shared by the forward and backward passes of segment_reduce. For meta tensors, only shapes are
// computed.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>

#include "csrc/kernels/segments.h"

namespace torchlot {

Reduction parse_reduction(std::string_view name);

// The kernels convert as they read, but only where that changes no value. Otherwise the data is
// cast to `dtype` first, as torch.sum casts it.
at::Tensor cast_if_lossy(const at::Tensor& data, std::optional<at::ScalarType> dtype);

// The result, and the `SegmentReduceArgs::extra` that the backward pass of min, max or prod needs.
using ResultAndExtra = std::tuple<at::Tensor, at::Tensor>;

// The operator _segment_reduce_with_extra, for those reductions of floating-point data.
ResultAndExtra segment_reduce_with_extra(const at::Tensor& data, const at::Tensor& offsets,
                                         std::string_view reduce,
                                         const std::optional<at::Scalar>& empty,
                                         std::optional<at::ScalarType> dtype);

// Arguments must have been checked. `empty` is the result for a segment with no rows.
ResultAndExtra reduce_segments(const at::Tensor& data, const at::Tensor& offsets,
                               Reduction reduction, const at::Scalar& empty,
                               at::ScalarType result_type, bool with_extra);

// The gradient of `data`, which has `row_count` rows of `type`. Sum and mean need no `data` or
// `result`, and only min, max and prod need `extra`.
at::Tensor compute_segment_grad(const at::Tensor& result_grad, const at::Tensor& data,
                                const at::Tensor& result, const at::Tensor& extra,
                                const at::Tensor& offsets, Reduction reduction,
                                const c10::SymInt& row_count, at::ScalarType type);

// Calls the operator _segment_grad, which makes compute_segment_grad visible to tracers.
at::Tensor segment_grad(const at::Tensor& result_grad, const std::optional<at::Tensor>& data,
                        const std::optional<at::Tensor>& result,
                        const std::optional<at::Tensor>& extra, const at::Tensor& offsets,
                        std::string_view reduce, c10::SymInt row_count, at::ScalarType type);

}  // namespace torchlot
