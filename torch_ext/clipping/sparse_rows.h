// Sums of the rows that examples have looked up in a table. Each is deterministic.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch_ext/clipping/example_grads.h"

namespace torchlot::clipping {

// Returns the same gradients, in which an example has at most one nonzero value for each row. Any
// cancellation has then happened before the norm is taken.
ExampleGrads coalesce_rows(const at::Tensor& rows, const at::Tensor& values, at::IntArrayRef shape);

// matrix[rows[i]] += values[i]
void add_to_rows(const at::Tensor& matrix, const at::Tensor& rows, const at::Tensor& values);

}  // namespace torchlot::clipping
