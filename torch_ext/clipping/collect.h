// Runs the backward pass of a plan, and collects the per-example gradients.
#pragma once

#include <optional>
#include <vector>

#include "torch_ext/clipping/backward.h"
#include "torch_ext/clipping/norms.h"
#include "torch_ext/clipping/parameter_grads.h"
#include "torch_ext/clipping/plan.h"

namespace torchlot::clipping {

// The slow path's input from one site: `input_grads` if the site has per-example gradients, and
// otherwise `output_grad`, the batch gradient of its output.
struct SlowPathRoot {
  const CaptureSite* site;
  std::optional<ExampleGrads> input_grads;
  at::Tensor output_grad;
};

struct CollectedGrads {
  std::vector<ParameterGrads> parameters;  // empty for those on the slow path
  std::vector<SlowPathRoot> slow_path_roots;
};

// Requests only the output gradients of the plan's sites, so autograd computes no weight gradient.
// Adds the norms of the fast-path parameters to `norms`.
CollectedGrads collect_site_grads(const Graph& graph, const Plan& plan, const BackwardPass& pass,
                                  NormAccumulator& norms);

}  // namespace torchlot::clipping
