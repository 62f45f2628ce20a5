// Argument checks that the clipping operators and clipped_grad share.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace torchlot {

void check_max_norm(double max_norm);
void check_mask(const std::optional<at::Tensor>& mask, const c10::SymInt& example_count);
void check_example_grads(at::TensorList grads, const std::optional<at::Tensor>& mask);

}  // namespace torchlot
