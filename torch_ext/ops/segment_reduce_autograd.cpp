// The backward pass of segment_reduce is one fused kernel. When it must itself be differentiable,
// it is written out in differentiable operators instead.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/where.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/library.h>

#include "csrc/kernels/segment_grad_math.h"
#include "torch_ext/ops/dtype_code.h"
#include "torch_ext/ops/ops.h"
#include "torch_ext/ops/segments.h"

namespace torchlot {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Broadcasts each segment's value to its rows, with zero outside the segments: the adjoint of a
// sum.
struct SegmentRepeat : torch::autograd::Function<SegmentRepeat> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& values,
                            const at::Tensor& offsets, const c10::SymInt& row_count) {
    context->save_for_backward({offsets});
    return segment_grad(values, {}, {}, {}, offsets, "sum", row_count, values.scalar_type());
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    return {segment_reduce(grads[0], context->get_saved_variables()[0]), {}, {}};
  }
};

namespace {

struct DifferentiableBackward {
  at::Tensor offsets;
  c10::SymInt row_count;

  [[nodiscard]] at::Tensor repeat_segments(const at::Tensor& values) const {
    return SegmentRepeat::apply(values, offsets, row_count);
  }
  [[nodiscard]] at::Tensor sum_segments(const at::Tensor& values) const {
    return segment_reduce(values, offsets);
  }

  // For each row, the product of the segment's other rows. Zeros are handled separately, to avoid
  // division by zero.
  [[nodiscard]] at::Tensor multiply_other_rows(const at::Tensor& x) const {
    const at::Tensor is_zero = x == 0;
    const at::Tensor nonzero = at::where(is_zero, 1, x);
    const at::Tensor zero = at::where(is_zero, x, 0);
    const at::Tensor zeros = is_zero.to(x.scalar_type());
    const at::Tensor other_zeros = repeat_segments(sum_segments(zeros)) - zeros;
    // With exactly one other zero, use its value, which has the correct derivative.
    const at::Tensor zero_part =
        at::where(other_zeros == 1, repeat_segments(sum_segments(zero)) - zero,
                  (other_zeros == 0).to(x.scalar_type()));
    return repeat_segments(segment_reduce(nonzero, offsets, "prod")) / nonzero * zero_part;
  }

  [[nodiscard]] at::Tensor compute_gradient(Reduction reduction, const at::Tensor& grad,
                                            const at::Tensor& data,
                                            const at::Tensor& result) const {
    using enum Reduction;
    if (reduction == kSum) {
      return repeat_segments(grad);
    }
    if (reduction == kMean) {
      return repeat_segments(
          (grad.to(at::kDouble) / get_broadcast_lengths(grad).clamp_min(1)).to(grad.scalar_type()));
    }
    // Rows outside the segments may be non-finite.
    const at::Tensor x =
        at::where(repeat_segments(at::ones_like(grad)) == 1, data.to(grad.scalar_type()), 0);
    const at::Tensor y = repeat_segments(result);
    if (reduction == kProd) {
      return repeat_segments(grad) * multiply_other_rows(x);
    }
    if (reduction == kNorm) {
      return repeat_segments(grad) * at::where(y == 0, 0, x / at::where(y == 0, 1, y));
    }
    if (reduction == kLogSumExp) {
      return repeat_segments(grad) * (x - y).exp();
    }
    const at::Tensor is_tie = x == y;
    const at::Tensor ties = at::where(get_broadcast_lengths(grad) == 0, 1, sum_segments(is_tie));
    return repeat_segments(grad / ties) * is_tie;
  }

  // Each segment's length, in a shape that broadcasts to `per_segment`.
  [[nodiscard]] at::Tensor get_broadcast_lengths(const at::Tensor& per_segment) const {
    c10::SymDimVector shape(per_segment.dim(), 1);
    shape[0] = per_segment.sym_size(0);
    return offsets.diff().view_symint(shape);
  }
};

}  // namespace

// The extra result is returned through `extra_output`, since compiled autograd does not support
// non-differentiable outputs.
struct SegmentReduceFunction : torch::autograd::Function<SegmentReduceFunction> {
  static constexpr bool is_traceable = true;

  static at::Tensor forward(AutogradContext* context, const at::Tensor& data,
                            const at::Tensor& offsets, std::string_view reduce,
                            const std::optional<at::Scalar>& empty,
                            std::optional<at::ScalarType> dtype, at::Tensor* extra_output) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    const Reduction reduction = parse_reduction(reduce);
    // Computing the extra result now is cheaper than reading the data again in the backward pass.
    const auto [result, extra] =
        reads_extra(reduction) && data.is_floating_point()
            ? segment_reduce_with_extra(data, offsets, reduce, empty, dtype)
            : ResultAndExtra{segment_reduce(data, offsets, reduce, empty, dtype), {}};
    context->save_for_backward(reads_data(reduction) ? variable_list{offsets, data, result, extra}
                                                     : variable_list{offsets, {}, {}, {}});
    context->saved_data["reduce"] = std::string(reduce);
    context->saved_data["row_count"] = data.sym_size(0);
    context->saved_data["type"] = data.scalar_type();
    *extra_output = extra;
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    const variable_list saved = context->get_saved_variables();
    const std::string& reduce = context->saved_data["reduce"].toStringRef();
    const c10::SymInt row_count = context->saved_data["row_count"].toSymInt();
    const at::ScalarType type = context->saved_data["type"].toScalarType();
    const at::Tensor data_grad =
        at::GradMode::is_enabled()
            ? DifferentiableBackward{.offsets = saved[0], .row_count = row_count}
                  .compute_gradient(parse_reduction(reduce), grads[0], saved[1], saved[2])
                  .to(type)
            : segment_grad(grads[0], saved[1], saved[2], saved[3], saved[0], reduce, row_count,
                           type);
    return {data_grad, {}, {}, {}, {}, {}};
  }
};

namespace {

bool needs_derivative(const at::Tensor& data) {
  return torch::autograd::isFwGradDefined(data) ||
         (data.requires_grad() && at::GradMode::is_enabled());
}

at::Tensor segment_reduce_autograd(const at::Tensor& data, const at::Tensor& offsets,
                                   std::string_view reduce, const std::optional<at::Scalar>& empty,
                                   std::optional<at::ScalarType> dtype) {
  // The backward pass must see the values that were reduced.
  const at::Tensor input = cast_if_lossy(data, dtype);
  if (needs_derivative(input)) {
    at::Tensor extra;
    return SegmentReduceFunction::apply(input, offsets, reduce, empty, dtype, &extra);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return segment_reduce(input, offsets, reduce, empty, dtype);
}

// A graph that was traced below autograd contains this operator, and may still be trained.
ResultAndExtra segment_reduce_with_extra_autograd(const at::Tensor& data, const at::Tensor& offsets,
                                                  std::string_view reduce,
                                                  const std::optional<at::Scalar>& empty,
                                                  std::optional<at::ScalarType> dtype) {
  const at::Tensor input = cast_if_lossy(data, dtype);
  if (needs_derivative(input) && reads_extra(parse_reduction(reduce))) {
    at::Tensor extra;
    const at::Tensor result =
        SegmentReduceFunction::apply(input, offsets, reduce, empty, dtype, &extra);
    return {result, extra};
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return segment_reduce_with_extra(input, offsets, reduce, empty, dtype);
}

}  // namespace

TORCH_LIBRARY_IMPL(torchlot, Autograd, library) {
  library.impl("segment_reduce", TORCH_FN(segment_reduce_autograd));
  library.impl("_segment_reduce", TORCH_FN(call_with_dtype_code<segment_reduce_autograd>));
  library.impl("_segment_reduce_with_extra",
               TORCH_FN(call_with_dtype_code<segment_reduce_with_extra_autograd>));
}

}  // namespace torchlot
