// The CUDA backend. Kernels run on the workspace's stream and never synchronize, so they can be
// captured in a graph. None uses a floating-point atomic. Invalid offsets and integer overflow are
// device-side assertions.
#pragma once

#include "csrc/kernels/backend.h"

namespace torchlot::cuda {

void add_fused_gram_norms(Workspace& workspace, const FusedGramNorms& args);
void compute_example_products(Workspace& workspace, const ExampleProducts& job);
void hide_non_finite(Workspace& workspace, const HideNonFiniteArgs& args);
void transpose(Workspace& workspace, const Transpose& job);
bool has_bfloat16_tensor_cores();

inline constexpr GpuKernels kGpuKernels{.add_fused_gram_norms = add_fused_gram_norms,
                                        .compute_example_products = compute_example_products,
                                        .hide_non_finite = hide_non_finite,
                                        .transpose = transpose,
                                        .has_bfloat16_tensor_cores = has_bfloat16_tensor_cores};
inline constexpr const GpuKernels* kGpu = &kGpuKernels;

#include "csrc/kernels/entry_points.h"

}  // namespace torchlot::cuda
