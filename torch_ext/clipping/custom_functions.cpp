#include "torch_ext/clipping/custom_functions.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "torch_ext/clipping/privacy_error.h"
#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {
namespace {

const RuleRegistration kCompiled(
    {"CompiledFunctionBackward"}, {.get_unsupported_reason = [](const Node&) {
      return "is a compiled model, whose backward pass can run only once. "
             "Compute the losses under "
             "torch.compiler.set_stance(\"force_eager\").";
    }});

}  // namespace

HiddenParameterGuard::HiddenParameterGuard(const Graph& graph, at::TensorList params)
    : graph_(graph) {
  for (const Node* node : graph.custom_function_nodes()) {
    if (get_node_name(*node) == "CheckpointFunctionBackward") {
      throw PrivacyError(
          "Reentrant checkpointing (CheckpointFunctionBackward) hides its parameters from the "
          "autograd graph. Pass use_reentrant=False to checkpoint().");
    }
  }
  if (!graph.custom_function_nodes().empty()) {
    for (const at::Tensor& param : params) {
      saved_grads_.emplace_back(param, std::exchange(param.mutable_grad(), {}));
    }
  }
}

HiddenParameterGuard::~HiddenParameterGuard() {
  for (auto& [param, grad] : saved_grads_) {
    param.mutable_grad() = std::move(grad);
  }
}

std::vector<Edge> HiddenParameterGuard::get_input_edges() const {
  std::vector<Edge> inputs;
  for (const Node* node : graph_.custom_function_nodes()) {
    // One input suffices. The first is usually an activation, whose gradient is needed anyway.
    const auto input = std::ranges::find_if(node->next_edges(), &Edge::is_valid);
    if (input != node->next_edges().end()) {
      inputs.push_back(*input);
    }
  }
  return inputs;
}

void HiddenParameterGuard::validate(const std::vector<std::string>& names) const {
  for (size_t i = 0; i < saved_grads_.size(); ++i) {
    if (saved_grads_[i].first.grad().defined()) {
      std::set<std::string> function_names;
      for (const Node* node : graph_.custom_function_nodes()) {
        function_names.insert(get_node_name(*node));
      }
      throw PrivacyError(fmt::format(
          "Cannot clip {}: {} computes its gradient outside the autograd graph. Pass the "
          "parameter to the function's apply(), and return its gradient from backward().",
          names[i], fmt::join(function_names, " or ")));
    }
  }
}

}  // namespace torchlot::clipping
