// The subgraph of an autograd graph between the losses and the parameters.
//
// A node represents one forward operator. "Input" and "output" refer to that operator, which is the
// reverse of autograd's accessors. Upstream is toward the parameters, and downstream toward the
// losses.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <bitset>
#include <optional>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace torchlot::clipping {

using torch::autograd::Edge;
using torch::autograd::Node;
using Shape = c10::DimVector;

// A nested tensor has no shape, and is treated as a scalar.
Shape get_output_shape(const Node& node, size_t output_index);
std::string get_node_name(const Node& node);

bool has_input_in(const std::unordered_set<const Node*>& nodes, const Node& node);

// Returns a tensor that `node` saved for its backward pass, and keeps it available to `node`.
at::Tensor unpack_saved_tensor(Node& node, torch::autograd::SavedVariable& saved);

class Graph {
 public:
  Graph(const Edge& root, at::TensorList params);

  // The nodes that depend on a parameter, each before its inputs.
  [[nodiscard]] const std::vector<Node*>& nodes() const { return nodes_; }

  // Returns the index of one parameter that the tensor at `edge` depends on, if any.
  [[nodiscard]] std::optional<size_t> find_upstream_parameter(const Edge& edge) const;
  [[nodiscard]] size_t find_upstream_parameter(const Node& node) const {
    return upstream_parameters_.at(&node);
  }
  [[nodiscard]] std::optional<size_t> get_parameter_index(const Node& node) const;

  // All custom functions upstream of the losses. They may use parameters that are not in the graph.
  [[nodiscard]] const std::vector<Node*>& custom_function_nodes() const {
    return custom_function_nodes_;
  }

  // Whether a backward pass calls a hook or a custom function.
  [[nodiscard]] bool runs_user_code() const {
    return has_hooks_ || !custom_function_nodes_.empty();
  }

  [[nodiscard]] bool has_nested_tensors() const { return has_nested_tensors_; }

  [[nodiscard]] bool uses_dtype(at::ScalarType dtype) const {
    return dtypes_[static_cast<size_t>(dtype)];
  }
  [[nodiscard]] bool uses_only_float64() const {
    return !uses_dtype(at::kHalf) && !uses_dtype(at::kBFloat16) && !uses_dtype(at::kFloat);
  }

  // A hash of the operators, their inputs' node types and the parameters in use. It is independent
  // of tensor sizes and loop iteration counts.
  [[nodiscard]] size_t compute_signature() const;

 private:
  void add_node(Node& node);

  std::unordered_map<const Node*, size_t> parameter_indices_;
  std::unordered_map<const Node*, size_t> upstream_parameters_;
  std::vector<Node*> nodes_;
  std::vector<Node*> custom_function_nodes_;
  std::vector<size_t> node_hashes_;  // one for each node
  std::bitset<c10::NumScalarTypes> dtypes_;
  bool has_hooks_ = false;
  bool has_nested_tensors_ = false;
};

}  // namespace torchlot::clipping
