// Adapts tensors to the kernels, with one row per index of the first dimension.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "csrc/kernels/backend.h"

namespace torchlot {

// float64 for float64, and float32 for the rest.
at::ScalarType widen_type(at::ScalarType type);

// The machine epsilon of `widen_type(type)`.
double get_epsilon(at::ScalarType type);
double get_max_epsilon(at::TensorList tensors);

// Throws unless the floating-point kernels support `tensor`. Messages refer to it as `name`.
void check_floating_point(const at::Tensor& tensor, std::string_view name);

// Returns a dense tensor whose storage holds its values: torch represents some negations and zeros
// lazily, as flags. An undefined tensor is returned unchanged.
at::Tensor materialize_tensor(const at::Tensor& tensor);

AnyFloatPointer get_float_pointer(const at::Tensor& tensor);

// The elements of a contiguous tensor.
template <typename T>
std::span<T> view_as_span(const at::Tensor& tensor) {
  return {tensor.data_ptr<std::remove_const_t<T>>(), static_cast<size_t>(tensor.numel())};
}

// Each row's norm over all of `tensors`, in float64. Rows whose `mask` is false get 0.
at::Tensor compute_row_norms(at::TensorList tensors, const std::optional<at::Tensor>& mask = {});

// For each tensor, the sum of its rows times float64 `weights`, in the widened type. Rows of weight
// zero add exactly zero, even if they are not finite.
std::vector<at::Tensor> compute_weighted_row_sums(at::TensorList tensors,
                                                  const at::Tensor& weights);

// The same, with each row weighted by its clip factor.
std::vector<at::Tensor> compute_clipped_row_sums(at::TensorList tensors,
                                                 const std::optional<at::Tensor>& mask,
                                                 ClipLimit limit);

}  // namespace torchlot
