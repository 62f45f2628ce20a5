// Takes one batch from its losses to its clip factors.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "torch_ext/clipping/backward.h"
#include "torch_ext/clipping/clip_factors.h"
#include "torch_ext/clipping/parameter_grads.h"

namespace torchlot::clipping {

struct BatchJob {
  const Graph& graph;
  const BackwardPass& pass;
  at::TensorList params;
  const std::vector<std::string>& names;
  const std::optional<at::Tensor>& mask;  // on any device
  ClipSettings settings;
};

// A parameter's clipped sum is its entry in `slow_path_sums`, plus its entry in `parameters` under
// `clip_factors`.
struct ClippedBatch {
  std::vector<ParameterGrads> parameters;
  ClipFactors clip_factors;
  std::vector<at::Tensor> slow_path_sums;  // undefined entries are zero
  bool has_slow_path = false;
  double max_slow_path_norm = 0;
  std::vector<std::string> methods;
};

ClippedBatch clip_batch(const BatchJob& job);

// Clips one example's whole gradient, and adds it to `sums`. Undefined entries are zero, and so is
// the whole gradient if `mask` is false.
void add_single_example(std::vector<at::Tensor>& sums, const std::vector<at::Tensor>& gradient,
                        at::TensorList params, const ClipSettings& settings,
                        const std::optional<at::Tensor>& mask);

}  // namespace torchlot::clipping
