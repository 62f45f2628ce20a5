// Sums each parameter's per-example gradients under the clip factors.
#pragma once

#include <functional>
#include <span>

#include "torch_ext/clipping/clip_factors.h"
#include "torch_ext/clipping/parameter_grads.h"

namespace torchlot::clipping {

// Adds to `sums`, whose undefined entries are zero, and frees `parameters` as it goes. It calls
// `on_sum(index)` for every parameter in order, as soon as that sum has been launched.
void add_weighted_sums(std::span<ParameterGrads> parameters, const ClipFactors& clip_factors,
                       std::span<at::Tensor> sums, const std::function<void(size_t)>& on_sum);

}  // namespace torchlot::clipping
