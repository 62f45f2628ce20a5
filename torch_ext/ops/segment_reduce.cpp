#include <ATen/FunctionalTensorWrapper.h>
#include <fmt/ostream.h>
#include <torch/library.h>

#include <cmath>
#include <limits>

#include "csrc/check.h"
#include "csrc/kernels/segment_grad_math.h"
#include "torch_ext/backend.h"
#include "torch_ext/ops/dispatch.h"
#include "torch_ext/ops/dtype_code.h"
#include "torch_ext/ops/ops.h"
#include "torch_ext/ops/segments.h"

namespace torchlot {
namespace {

using enum Reduction;

void check_type(at::ScalarType type, std::string_view name) {
  const bool is_supported = visit_type(
      type, [type]<typename T>(T) { return c10::CppTypeToScalarType<T>::value == type; });
  check_argument(
      is_supported,
      "{} {}: use float64, float32, float16, bfloat16, int64, int32, int16, int8, uint8 or bool",
      name, c10::toString(type));
}

void check_tensors(const at::Tensor& data, const at::Tensor& offsets) {
  check_supported_tensor(data, "data");
  check_supported_tensor(offsets, "offsets");
  check_same_device(offsets, "offsets", data, "data");
  check_type(data.scalar_type(), "data has type");
  check_argument(data.dim() > 0, "data is a scalar: use a tensor of shape [rows, ...]");
  const at::ScalarType type = offsets.scalar_type();
  check_argument(
      (type == at::kLong || type == at::kInt) && offsets.dim() == 1 &&
          offsets.sym_size(0).sym_gt(0).expect_true(__FILE__, __LINE__),
      "offsets has type {} and shape {}: use a vector of int64 or int32, with one more entry than "
      "there are segments",
      c10::toString(type), fmt::streamed(offsets.sym_sizes()));
}

at::ScalarType get_result_type(Reduction reduction, at::ScalarType data,
                               std::optional<at::ScalarType> dtype) {
  if (reduction == kArgMin || reduction == kArgMax) {
    return at::kLong;
  }
  if (reduction == kMean || reduction == kNorm || reduction == kLogSumExp) {
    const at::ScalarType type =
        dtype.value_or(c10::isFloatingType(data) ? data : c10::get_default_dtype_as_scalartype());
    check_argument(c10::isFloatingType(type),
                   "dtype is {}: this reduction needs a floating-point type", c10::toString(type));
    return type;
  }
  const bool widens = (reduction == kSum || reduction == kProd) && !c10::isFloatingType(data);
  return dtype.value_or(widens ? at::kLong : data);
}

at::Scalar get_default_empty(Reduction reduction, at::ScalarType type) {
  if (reduction == kMin || reduction == kMax || reduction == kLogSumExp) {
    return visit_type(type, [reduction]<typename T>(T) -> at::Scalar {
      if constexpr (std::is_integral_v<T>) {
        return int64_t{reduction == kMin ? std::numeric_limits<T>::max()
                                         : std::numeric_limits<T>::min()};
      } else {
        return reduction == kMin ? HUGE_VAL : -HUGE_VAL;
      }
    });
  }
  if (reduction == kArgMin || reduction == kArgMax) {
    return -1;
  }
  return reduction == kProd ? 1 : 0;
}

void check_empty(const at::Scalar& empty, at::ScalarType type) {
  const double value = empty.toDouble();
  const bool is_representable = visit_type(type, [&]<typename T>(T) {
    using Limits = std::numeric_limits<T>;
    const bool in_range = value >= static_cast<double>(Limits::lowest()) &&
                          value <= static_cast<double>(Limits::max());
    return std::is_integral_v<T> ? in_range && value == std::trunc(value)
                                 : in_range || !std::isfinite(value);
  });
  check_argument(is_representable, "empty is {}, which is not representable in the result type, {}",
                 value, c10::toString(type));
}

template <bool with_extra>
ResultAndExtra check_and_reduce(const at::Tensor& data, const at::Tensor& offsets,
                                std::string_view reduce, const std::optional<at::Scalar>& empty,
                                std::optional<at::ScalarType> dtype) {
  const Reduction reduction = parse_reduction(reduce);
  check_tensors(data, offsets);
  check_type(dtype.value_or(at::kFloat), "dtype is");
  const at::ScalarType type = get_result_type(reduction, data.scalar_type(), dtype);
  if (empty) {
    check_empty(*empty, type);
  }
  const at::Tensor input = cast_if_lossy(data, dtype);
  check_argument(
      !with_extra || (reads_extra(reduction) && input.is_floating_point()),
      "reduce is {:?} and data has type {}: only the min, max and prod of floating-point "
      "data have an extra result",
      reduce, c10::toString(input.scalar_type()));
  return reduce_segments(input, offsets, reduction,
                         empty.value_or(get_default_empty(reduction, type)), type, with_extra);
}

at::Tensor segment_reduce_kernel(const at::Tensor& data, const at::Tensor& offsets,
                                 std::string_view reduce, const std::optional<at::Scalar>& empty,
                                 std::optional<at::ScalarType> dtype) {
  return std::get<0>(check_and_reduce<false>(data, offsets, reduce, empty, dtype));
}

at::Tensor unwrap_functional(const at::Tensor& tensor) {
  at::functionalization::impl::sync(tensor);
  return at::functionalization::impl::from_functional_tensor(tensor, /*assert_functional=*/false);
}

// All compiled graphs are traced below this dispatch key. dtype_code.h explains why a dtype needs a
// separate operator.
at::Tensor functionalize(const at::Tensor& data, const at::Tensor& offsets, std::string_view reduce,
                         const std::optional<at::Scalar>& empty,
                         std::optional<at::ScalarType> dtype) {
  static const auto encoded_op =
      find_operator<DtypeCodeSignature<at::Tensor>>("torchlot::_segment_reduce");
  if (dtype) {
    return encoded_op.call(data, offsets, reduce, empty, encode_dtype(dtype));
  }
  const at::Tensor unwrapped_data = unwrap_functional(data);
  const at::Tensor unwrapped_offsets = unwrap_functional(offsets);
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::Functionalize);
  const at::Tensor result = segment_reduce(unwrapped_data, unwrapped_offsets, reduce, empty);
  const bool was_unwrapped = unwrapped_data.is_same(data) && unwrapped_offsets.is_same(offsets);
  return was_unwrapped ? result : at::functionalization::impl::to_functional_tensor(result);
}

}  // namespace

at::Tensor segment_reduce(const at::Tensor& data, const at::Tensor& offsets,
                          std::string_view reduce, const std::optional<at::Scalar>& empty,
                          std::optional<at::ScalarType> dtype) {
  static const auto op = find_operator<decltype(segment_reduce)>("torchlot::segment_reduce");
  return op.call(data, offsets, reduce, empty, dtype);
}

ResultAndExtra segment_reduce_with_extra(const at::Tensor& data, const at::Tensor& offsets,
                                         std::string_view reduce,
                                         const std::optional<at::Scalar>& empty,
                                         std::optional<at::ScalarType> dtype) {
  static const auto op =
      find_operator<DtypeCodeSignature<ResultAndExtra>>("torchlot::_segment_reduce_with_extra");
  return op.call(data, offsets, reduce, empty, encode_dtype(dtype));
}

TORCH_LIBRARY_FRAGMENT(torchlot, library) {
  library.def(
      "segment_reduce(Tensor data, Tensor offsets, str reduce=\"sum\", *, Scalar? empty=None, "
      "ScalarType? dtype=None) -> Tensor",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "_segment_reduce(Tensor data, Tensor offsets, str reduce, Scalar? empty, int? dtype) -> "
      "Tensor",
      {at::Tag::pt2_compliant_tag});
  library.def(
      "_segment_reduce_with_extra(Tensor data, Tensor offsets, str reduce, Scalar? empty, "
      "int? dtype) -> (Tensor, Tensor)",
      {at::Tag::pt2_compliant_tag});
  library.impl("segment_reduce", c10::DispatchKey::Functionalize, TORCH_FN(functionalize));
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Meta}) {
    library.impl("segment_reduce", key, TORCH_FN(segment_reduce_kernel));
    library.impl("_segment_reduce", key, TORCH_FN(call_with_dtype_code<segment_reduce_kernel>));
    library.impl("_segment_reduce_with_extra", key,
                 TORCH_FN(call_with_dtype_code<check_and_reduce<true>>));
  }
}

}  // namespace torchlot
