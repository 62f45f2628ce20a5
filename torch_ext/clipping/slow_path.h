// The general fallback: one autograd backward pass per example, over the smallest subgraph that the
// plan allows. It needs no rule, and stores one example's gradient at a time.
#pragma once

#include <optional>
#include <vector>

#include "torch_ext/clipping/collect.h"

namespace torchlot::clipping {

struct SingleExampleGrad {
  std::vector<at::Tensor> parts;  // undefined for fast-path and unused parameters
  double norm = 0;                // not finite if the example must be dropped
};

class SlowPath {
 public:
  SlowPath(const Graph& graph, const Plan& plan, const BackwardPass& pass, at::TensorList params,
           std::vector<SlowPathRoot> roots);

  // Throws InseparableError if the gradient is not finite but might be finite in a batch of one.
  [[nodiscard]] SingleExampleGrad compute_gradient(int64_t example_index) const;

 private:
  struct Targets {
    std::vector<Edge> edges;
    std::vector<size_t> parameter_indices;
  };

  struct Selection {
    int64_t example_index;  // -1 selects no example, and gives zero gradients
    double scale = 1;
  };

  // Returns loss weights that select one example.
  [[nodiscard]] at::Tensor create_one_hot_weights(int64_t example_index) const;
  // Returns the selected example's gradient at each root.
  [[nodiscard]] std::vector<at::Tensor> compute_root_grads(Selection selection) const;
  [[nodiscard]] SingleExampleGrad run(Selection selection) const;
  [[nodiscard]] std::vector<at::Tensor> run_from_sites(
      const std::vector<at::Tensor>& root_grads) const;

  const Graph& graph_;
  BackwardPass pass_;
  std::vector<SlowPathRoot> site_roots_;
  size_t parameter_count_;
  Targets from_sites_;
  Targets from_losses_;
};

// Computes the gradient of a batch of one with an ordinary backward pass. It is finite if and only
// if the example would not be dropped from a larger batch. Reading its norm would synchronize, so
// that is set only if the graph uses float16.
SingleExampleGrad compute_single_gradient(const Graph& graph, const BackwardPass& pass,
                                          at::TensorList params);

}  // namespace torchlot::clipping
