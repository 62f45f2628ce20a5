#include "torch_ext/clipping/rule.h"

#include <string>
#include <unordered_map>

namespace torchlot::clipping {
namespace {

std::unordered_map<std::string_view, Rule>& get_registry() {
  static std::unordered_map<std::string_view, Rule> rules;
  return rules;
}

}  // namespace

OpEdge OpEdge::create(Node& node, size_t input_index, size_t output_index) {
  const Edge& edge = node.next_edge(input_index);
  return {.node = &node,
          .input_index = input_index,
          .output_index = output_index,
          .input_shape = get_output_shape(*edge.function, edge.input_nr),
          .output_shape = get_output_shape(node, output_index)};
}

ExampleMapping propagate_broadcast(const BatchedOpEdge& op) {
  const int64_t dim = op.axis.dim - (op.output_rank() - op.input_rank());
  return dim < 0 || op.input_shape[dim] == 1 ? kSharedMapping : op.map_to_input_dim(dim);
}

ExampleGrads compute_broadcast_grads(const BatchedOpEdge& op, const at::Tensor& output_grad) {
  return ExampleGrads::dense(op.axis.split_by_example(output_grad)).sum_to(op.input_shape);
}

ExampleMapping propagate_layer(const BatchedOpEdge& op) {
  if (op.axis.dim != 0) {
    return kUnknownMapping;
  }
  return op.input_index == 0 ? op.map_to_input_dim(0) : kSharedMapping;
}

RuleRegistration::RuleRegistration(std::initializer_list<std::string_view> names,
                                   const Rule& rule) {
  for (const std::string_view name : names) {
    const bool is_new = get_registry().emplace(name, rule).second;
    TORCH_INTERNAL_ASSERT(is_new, "two rules for ", name);
  }
}

const Rule& get_rule(const Node& node) {
  static const Rule kEmptyRule;
  const auto entry = get_registry().find(get_node_name(node));
  return entry == get_registry().end() ? kEmptyRule : entry->second;
}

}  // namespace torchlot::clipping
