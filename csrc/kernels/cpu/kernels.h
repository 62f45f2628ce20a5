// The CPU backend. Its results do not depend on the thread count.
#pragma once

#include "csrc/kernels/backend.h"

namespace torchlot::cpu {

void compute_grams(const Grams& job);

inline constexpr const GpuKernels* kGpu = nullptr;

#include "csrc/kernels/entry_points.h"

}  // namespace torchlot::cpu
