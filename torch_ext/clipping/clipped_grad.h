#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace torchlot {

namespace clipping {
struct ClippedBatch;
}  // namespace clipping

// Callbacks around the backward passes of one batch.
struct BackwardHooks {
  // Called with each custom autograd function in the graph, before the first backward pass.
  std::function<void(torch::autograd::Node&)> on_custom_function;
  // Called once the model's own code has all run, before any sum changes.
  std::function<void()> after;
};

// The sum of clipped per-example gradients, over any number of batches.
//
// Each example adds a vector whose norm, over all the parameters together, is at most `max_norm`.
// An example that is masked out, or whose gradient is not finite, adds exactly zero. Each loss must
// depend on its own example only. A cross-example dependence that is visible in the autograd graph
// throws PrivacyError, and leaves the sums unchanged. If the graph cannot separate the examples,
// the error is an InseparableError, and they can still be added one at a time.
class ClippedGradSum {
 public:
  using GradientCallback = std::function<void(size_t index, at::Tensor sum)>;

  // Error messages identify the parameters by `names`, or else by index.
  ClippedGradSum(std::vector<at::Tensor> params, double max_norm,
                 std::vector<std::string> names = {});

  // Runs the backward pass of `losses`, one for each example. Returns a hash of the operators in
  // their graph.
  //
  // With `on_gradient`, this is the last batch, and `take` is not needed. It receives each sum
  // once, in the order of `params` and as early as possible, so that communication overlaps
  // computation.
  size_t add(const at::Tensor& losses, const std::optional<at::Tensor>& mask = {},
             bool retain_graph = false, const GradientCallback& on_gradient = {},
             const BackwardHooks& hooks = {});

  // Whether this parameter received a gradient, in any sum returned so far.
  [[nodiscard]] bool is_reached(size_t index) const { return is_reached_.at(index); }

  // Returns the sums, in float32 or wider and with the parameters' strides, and resets them.
  std::vector<at::Tensor> take();

  // How each parameter was clipped in the last batch. It does not depend on that batch's sizes.
  [[nodiscard]] const std::vector<std::string>& methods() const { return methods_; }

 private:
  void add_batch(clipping::ClippedBatch& batch, const GradientCallback& on_gradient);
  at::Tensor take_sum(size_t index);
  void emit_all_sums(const GradientCallback& on_gradient);

  std::vector<at::Tensor> params_;
  double max_norm_;
  std::vector<std::string> names_;
  std::vector<at::Tensor> sums_;
  std::vector<bool> is_reached_;
  std::vector<std::string> methods_;
  double epsilon_ = 0;
};

}  // namespace torchlot
