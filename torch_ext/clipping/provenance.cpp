#include "torch_ext/clipping/provenance.h"

#include <ranges>

namespace torchlot::clipping {
namespace {

// VJPs follow each path separately, and recurrently used weights have exponentially many paths.
constexpr size_t kMaxVjpStepCount = 4096;

int64_t count_elements(const Node& node, size_t output_index) {
  return c10::multiply_integers(get_output_shape(node, output_index));
}

}  // namespace

ProvenanceAnalysis::ProvenanceAnalysis(const Graph& graph) : graph_(graph) {
  node_infos_.reserve(graph.nodes().size());
  for (Node* node : std::views::reverse(graph.nodes())) {
    const Rule& rule = get_rule(*node);
    const Type type =
        graph.get_parameter_index(*node) ? Type::kWeights : classify_node(*node, rule);
    const bool has_lookups =
        rule.is_lookup ||
        (type == Type::kOther && std::ranges::any_of(node->next_edges(), [&](const Edge& edge) {
           const auto entry = node_infos_.find(edge.function.get());
           return entry != node_infos_.end() && entry->second.has_lookups;
         }));
    node_infos_.emplace(node, NodeInfo{.rule = &rule, .type = type, .has_lookups = has_lookups});
  }
}

ProvenanceAnalysis::Type ProvenanceAnalysis::classify_node(Node& node, const Rule& rule) const {
  if (rule.is_lookup) {
    return Type::kOther;
  }
  bool has_only_weights = true;
  int64_t max_weight_size = 0;
  const bool skips_first = rule.overwrites_first_input && !node.next_edge(0).is_valid();
  const auto operands = node.next_edges() | std::views::drop(skips_first ? 1 : 0);
  for (const Edge& edge : operands) {
    const auto entry = node_infos_.find(edge.function.get());
    if (entry != node_infos_.end() && entry->second.type == Type::kOther) {
      return Type::kOther;
    }
    if (entry != node_infos_.end() && entry->second.type == Type::kWeights) {
      max_weight_size = std::max(max_weight_size, count_elements(*edge.function, edge.input_nr));
    } else {
      has_only_weights = false;
    }
  }
  const bool is_larger = count_elements(node, 0) > max_weight_size;
  if (has_only_weights) {
    return is_larger && operands.size() == 1 ? Type::kBroadcastWeights : Type::kWeights;
  }
  // An operand of the weights' size is a mask or a frozen weight, and a smaller one is a scale. A
  // batch of one can have that size too, and in float16 it must be classified as data.
  const Shape shape = get_output_shape(node, 0);
  const bool may_be_single_example =
      graph_.uses_dtype(at::kHalf) && std::ranges::count(shape, 1) > 0;
  return rule.preserves_element_order && !is_larger && !may_be_single_example ? Type::kWeights
                                                                              : Type::kOther;
}

std::vector<OpEdge> ProvenanceAnalysis::get_op_edges(Node& node, size_t output_index) const {
  std::vector<OpEdge> op_edges;
  for (size_t input_index = 0; input_index < node.num_outputs(); ++input_index) {
    if (const Edge& edge = node.next_edge(input_index); graph_.find_upstream_parameter(edge)) {
      OpEdge& op = op_edges.emplace_back(OpEdge::create(node, input_index, output_index));
      op.input_is_weight = node_infos_.at(edge.function.get()).type == Type::kWeights;
    }
  }
  return op_edges;
}

std::vector<Edge> ProvenanceAnalysis::get_layer_outputs() const {
  const auto is_weights = [&](const Edge& edge) {
    const auto entry = node_infos_.find(edge.function.get());
    return entry != node_infos_.end() && entry->second.type != Type::kOther;
  };
  std::vector<Edge> outputs;
  for (Node* node : graph_.nodes()) {
    if (node_infos_.at(node).type == Type::kOther &&
        std::ranges::any_of(node->next_edges(), is_weights)) {
      for (uint32_t output_index = 0; output_index < node->num_inputs(); ++output_index) {
        outputs.emplace_back(node->getptr(), output_index);
      }
    }
  }
  return outputs;
}

bool ProvenanceAnalysis::supports_vjp(const Edge& edge) const {
  std::vector<const Edge*> pending{&edge};
  for (size_t step_count = 0; !pending.empty(); ++step_count) {
    const Edge& next = *pending.back();
    pending.pop_back();
    const Rule& rule = get_node_rule(*next.function);
    for (const OpEdge& op : get_op_edges(*next.function, next.input_nr)) {
      if (!rule.compute_vjp || !op.is_real() || step_count > kMaxVjpStepCount ||
          (rule.supports_vjp && !rule.supports_vjp(op))) {
        return false;
      }
      pending.push_back(&op.input_edge());
    }
  }
  return true;
}

}  // namespace torchlot::clipping
