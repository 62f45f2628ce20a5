#include "torch_ext/clipping/graph.h"

#include <c10/util/hash.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>
#include <torch/headeronly/version.h>

#include <algorithm>
#include <ranges>
#include <string_view>

namespace torchlot::clipping {
namespace {

// ATen nodes are named like AddBackward0. The node of an autograd.Function has no trailing digit.
bool is_custom_function(std::string_view name) {
  return !name.substr(0, name.size() - 1).ends_with("Backward") && name != "AccumulateGrad" &&
         name != "CopySlices" && name != "CopyBackwards";
}

}  // namespace

Shape get_output_shape(const Node& node, size_t output_index) {
  Shape shape;
  if (node.input_metadata(output_index).is_nested_tensor()) {
    return shape;
  }
  for (const c10::SymInt& size : node.input_metadata(output_index).shape_as_dim_vector()) {
    shape.push_back(size.expect_int());
  }
  return shape;
}

std::string get_node_name(const Node& node) {
  constexpr std::string_view kNamespace = "torch::autograd::";
  const std::string name = node.name();
  return name.starts_with(kNamespace) ? name.substr(kNamespace.size()) : name;
}

bool has_input_in(const std::unordered_set<const Node*>& nodes, const Node& node) {
  return std::ranges::any_of(node.next_edges(),
                             [&](const Edge& edge) { return nodes.contains(edge.function.get()); });
}

at::Tensor unpack_saved_tensor(Node& node, torch::autograd::SavedVariable& saved) {
  at::Tensor tensor = saved.unpack(node.getptr());
  if (saved.has_hooks()) {
    // Unpacking outside a backward pass recomputes a checkpointed region. With selective
    // checkpointing, torch before 2.16 silently returns wrong values from the second recomputation,
    // and raises only on the third.
    if (TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 16 &&
        torch::autograd::get_current_graph_task_id() < 0) {
      tensor = saved.unpack(node.getptr());
    }
    // Activation checkpointing returns each tensor only once, and the node itself still needs it.
    saved = torch::autograd::SavedVariable(tensor.detach(), /*is_output=*/false);
  }
  return tensor;
}

Graph::Graph(const Edge& root, at::TensorList params) {
  for (size_t i = 0; i < params.size(); ++i) {
    if (params[i].requires_grad()) {
      if (const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(params[i])) {
        parameter_indices_.emplace(accumulator.get(), i);
      }
    }
  }
  // Iterative depth-first search: an unrolled recurrence would overflow the call stack.
  std::unordered_set<const Node*> visited{root.function.get()};
  std::vector<std::pair<Node*, size_t>> stack{{root.function.get(), 0}};
  while (!stack.empty()) {
    auto& [node, next_input] = stack.back();
    if (next_input == node->num_outputs()) {
      add_node(*node);
      stack.pop_back();
    } else if (Node* input = node->next_edge(next_input++).function.get();
               input != nullptr && visited.insert(input).second) {
      stack.emplace_back(input, 0);
    }
  }
  std::ranges::reverse(nodes_);
}

void Graph::add_node(Node& node) {
  const std::string name = get_node_name(node);
  if (is_custom_function(name)) {
    custom_function_nodes_.push_back(&node);
  }
  std::optional<size_t> parameter_index = get_parameter_index(node);
  // A parameter's AccumulateGrad node is never run.
  has_hooks_ =
      has_hooks_ || (!parameter_index && (!node.tensor_pre_hooks().empty() ||
                                          !node.pre_hooks().empty() || !node.post_hooks().empty()));
  // Search from the last input, so that a layer is identified by its own weights.
  for (size_t i = node.num_outputs(); i > 0 && !parameter_index; --i) {
    parameter_index = find_upstream_parameter(node.next_edge(i - 1));
  }
  if (parameter_index) {
    upstream_parameters_.emplace(&node, *parameter_index);
    nodes_.push_back(&node);
    if (node.num_inputs() > 0) {
      dtypes_.set(static_cast<size_t>(node.input_metadata(0).dtype().toScalarType()));
      has_nested_tensors_ = has_nested_tensors_ || node.input_metadata(0).is_nested_tensor();
    }
    size_t hash = c10::get_hash(name, *parameter_index);
    // Hash only two inputs, because a loop's iteration count can set the input count of cat().
    for (const Edge& edge : node.next_edges() | std::views::take(2)) {
      const Node* input = edge.function.get();
      hash = c10::hash_combine(hash, input == nullptr ? 0 : typeid(*input).hash_code());
    }
    node_hashes_.push_back(hash);
  }
}

size_t Graph::compute_signature() const {
  std::vector<size_t> hashes = node_hashes_;
  std::ranges::sort(hashes);
  hashes.erase(std::ranges::unique(hashes).begin(), hashes.end());
  return c10::get_hash(hashes);
}

std::optional<size_t> Graph::find_upstream_parameter(const Edge& edge) const {
  const auto entry = upstream_parameters_.find(edge.function.get());
  if (entry == upstream_parameters_.end() ||
      c10::multiply_integers(get_output_shape(*edge.function, edge.input_nr)) == 0) {
    return std::nullopt;
  }
  return entry->second;
}

std::optional<size_t> Graph::get_parameter_index(const Node& node) const {
  const auto entry = parameter_indices_.find(&node);
  return entry == parameter_indices_.end() ? std::nullopt : std::optional(entry->second);
}

}  // namespace torchlot::clipping
