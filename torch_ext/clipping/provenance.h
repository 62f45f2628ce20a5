// Classifies each tensor in the graph by whether it derives from parameters only.
//
// This is a heuristic, because the graph does not show whether a tensor without a gradient is a
// frozen weight or batch data. It only selects among paths, all of which are exact.
#pragma once

#include <unordered_map>

#include "torch_ext/clipping/rule.h"

namespace torchlot::clipping {

class ProvenanceAnalysis {
 public:
  explicit ProvenanceAnalysis(const Graph& graph);

  [[nodiscard]] const Rule& get_node_rule(const Node& node) const {
    return *node_infos_.at(&node).rule;
  }

  // Returns the edges between an output of `node` and each input that depends on a parameter.
  [[nodiscard]] std::vector<OpEdge> get_op_edges(Node& node, size_t output_index) const;

  // Whether rules can propagate per-example gradients from `edge` to every upstream parameter.
  [[nodiscard]] bool supports_vjp(const Edge& edge) const;

  // Returns the outputs of the operators that combine weights with other tensors.
  [[nodiscard]] std::vector<Edge> get_layer_outputs() const;

  [[nodiscard]] bool has_lookups(const Edge& edge) const {
    return node_infos_.at(edge.function.get()).has_lookups;
  }

 private:
  enum class Type : uint8_t { kWeights, kBroadcastWeights, kOther };

  struct NodeInfo {
    const Rule* rule;
    Type type;
    bool has_lookups;  // at this node or upstream
  };

  [[nodiscard]] Type classify_node(Node& node, const Rule& rule) const;

  const Graph& graph_;
  std::unordered_map<const Node*, NodeInfo> node_infos_;
};

}  // namespace torchlot::clipping
