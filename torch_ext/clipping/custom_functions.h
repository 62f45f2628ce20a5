// Detects custom autograd functions that use parameters which are not in the graph.
#pragma once

#include <string>
#include <vector>

#include "torch_ext/clipping/graph.h"

namespace torchlot::clipping {

// Such a function runs a nested backward pass, which accumulates unclipped gradients in `.grad`.
// The guard clears each `.grad` to detect this, and restores the original on destruction.
class HiddenParameterGuard {
 public:
  // Throws PrivacyError for reentrant checkpointing, which always hides its parameters.
  HiddenParameterGuard(const Graph& graph, at::TensorList params);
  HiddenParameterGuard(const HiddenParameterGuard&) = delete;
  HiddenParameterGuard& operator=(const HiddenParameterGuard&) = delete;
  ~HiddenParameterGuard();

  // A backward pass with these targets runs every custom function.
  [[nodiscard]] std::vector<Edge> get_input_edges() const;

  // Throws PrivacyError if a nested backward pass has set a parameter's `.grad`.
  void validate(const std::vector<std::string>& names) const;

 private:
  const Graph& graph_;
  std::vector<std::pair<at::Tensor, at::Tensor>> saved_grads_;  // parameters, and their gradients
};

}  // namespace torchlot::clipping
