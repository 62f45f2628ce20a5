// The operators, for C++ callers. docs/api.md says what they compute.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

namespace torchlot {

at::Tensor segment_reduce(const at::Tensor& data, const at::Tensor& offsets,
                          std::string_view reduce = "sum",
                          const std::optional<at::Scalar>& empty = {},
                          std::optional<at::ScalarType> dtype = {});

at::Tensor example_norms(at::TensorList grads, const std::optional<at::Tensor>& mask = {});

std::vector<at::Tensor> clipped_sum(at::TensorList grads, double max_norm,
                                    const std::optional<at::Tensor>& mask = {});

std::tuple<at::Tensor, at::Tensor> pad_to_multiple(const at::Tensor& indices,
                                                   int64_t multiple = 32);

// x = (x + stddev * z) * scale, in place. Each call takes a new key from operating-system entropy.
void add_noise_(const at::Tensor& tensor, double stddev, double scale = 1);

}  // namespace torchlot
