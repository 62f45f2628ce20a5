// The private segment operators take a dtype as its integer code. AOTInductor in torch 2.11 shifts
// a ScalarType argument to the next enumerator, and then misreads the result.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "csrc/check.h"

namespace torchlot {

inline at::ScalarType decode_dtype(int64_t code) {
  check_argument(code >= 0 && code < static_cast<int64_t>(at::ScalarType::Undefined),
                 "dtype is {}, which is not the integer value of a ScalarType", code);
  return static_cast<at::ScalarType>(code);
}

inline std::optional<int64_t> encode_dtype(std::optional<at::ScalarType> type) {
  return type.transform([](at::ScalarType value) { return static_cast<int64_t>(value); });
}

template <typename Result>
using DtypeCodeSignature = Result(const at::Tensor&, const at::Tensor&, std::string_view,
                                  const std::optional<at::Scalar>&, std::optional<int64_t>);

// `kKernel` has segment_reduce's parameters.
template <auto kKernel>
auto call_with_dtype_code(const at::Tensor& data, const at::Tensor& offsets,
                          std::string_view reduce, const std::optional<at::Scalar>& empty,
                          std::optional<int64_t> dtype) {
  return kKernel(data, offsets, reduce, empty, dtype.transform(decode_dtype));
}

}  // namespace torchlot
