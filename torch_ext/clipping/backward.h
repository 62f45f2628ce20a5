// The backward passes that clipping runs. None modifies a parameter's `.grad`.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "torch_ext/clipping/graph.h"

namespace torchlot::clipping {

// Returns the contribution of one output gradient to the gradient of a node's input.
using InputGrads = std::function<at::Tensor(size_t input_index)>;

struct BackwardPass {
  at::Tensor losses;
  double scale;  // the loss scale, which multiplies every gradient
  bool retain_graph;
  // Additional targets of every pass, which force the custom functions to run.
  std::vector<Edge> custom_function_inputs;
  // Whether hooks or custom functions run. They might modify a captured gradient in place.
  bool runs_user_code;
  // If set, the examples for which it is false get a gradient of zero.
  std::optional<at::Tensor> is_included;

  [[nodiscard]] BackwardPass with_retained_graph() const;

  // Returns the gradients at `targets`, undefined for those not reached. `loss_weights` has one
  // entry per loss, and defaults to ones.
  [[nodiscard]] std::vector<at::Tensor> run(std::vector<Edge> targets,
                                            const at::Tensor& loss_weights = {}) const;

  // Runs the pass up to `targets`. Calls `on_gradient` with the gradient at each of `outputs`,
  // after the user's hooks and while it is still in cache. A non-empty result replaces the node's
  // backward function for that output.
  void run_with_hooks(
      const std::vector<Edge>& outputs, std::vector<Edge> targets,
      const std::function<InputGrads(size_t output_index, const at::Tensor& grad)>& on_gradient,
      const at::Tensor& loss_weights = {}) const;
};

// Returns the gradients at `targets`, given `grads` at `roots`.
std::vector<at::Tensor> run_backward(const std::vector<Edge>& roots,
                                     const std::vector<at::Tensor>& grads,
                                     const std::vector<Edge>& targets, bool retain_graph);

// An ordinary backward pass, which gives the per-example gradient of a batch of one. Entries of
// unused parameters are undefined.
std::vector<at::Tensor> compute_parameter_grads(const BackwardPass& pass, at::TensorList params);

}  // namespace torchlot::clipping
