// Matrix products, and their rounding errors. Products of float32 are in full precision, whatever
// the user has allowed the model. On a GPU, products of bfloat16 run on tensor cores.
#pragma once

#include <ATen/core/Tensor.h>

#include "csrc/kernels/factor.h"

namespace torchlot::clipping {

// Whether such a tensor is multiplied as it is stored, with sums in float32.
bool multiplies_in_bfloat16(const at::Tensor& tensor);

// Whether rounding this [B, T, n] factor after scaling it may often exceed the margin.
bool is_long_bfloat16_factor(const at::Tensor& factor);

// `tensor` is [B, T, n].
Factor describe_factor(const at::Tensor& tensor);

// Copies the tensor unless its last dimension is contiguous.
at::Tensor make_rows_contiguous(const at::Tensor& tensor);

// Whether its Gram matrices are left to FusedGramNorms.
bool has_fused_gram(const at::Tensor& factor);

// For the other factors: from [B, T, n] to [B, T, T].
at::Tensor compute_gram(const at::Tensor& rows);

// The maximum error of an entry of a Gram matrix, relative to the product of its two rows' norms.
// `factor` gives the dtype and the device.
double get_gram_error(const at::Tensor& factor, int64_t columns);

// Whether the CPU would convolve such a tensor in full float32.
bool convolves_in_float32(const at::Tensor& tensor);

// Adds left^T right to `sum`, which has `shape`, is in float32 or wider, and may be undefined.
void add_product(at::Tensor& sum, at::IntArrayRef shape, const at::Tensor& left,
                 const at::Tensor& right);

// Returns rows weight^T, for two matrices, at the precision that the model is allowed.
at::Tensor apply_linear(const at::Tensor& rows, const at::Tensor& weight);

// sum += addend, where an undefined `sum` is zero. `sum` may come to share `addend`'s memory.
void accumulate(at::Tensor& sum, const at::Tensor& addend);

bool is_contiguous_of_type(const at::Tensor& sum, at::ScalarType type);

}  // namespace torchlot::clipping
