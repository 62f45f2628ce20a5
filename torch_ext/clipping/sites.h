// Finds where parameters are applied to the batch, by propagating the batch axis from the losses.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "torch_ext/clipping/probe.h"
#include "torch_ext/clipping/provenance.h"

namespace torchlot::clipping {

// An operator whose output is mapped to examples, and one input that all examples share. No site is
// upstream of another site's shared input.
struct CaptureSite : BatchedOpEdge {
  std::optional<int64_t> single_example;  // replaces `axis` if the output has one example
  bool has_example_grads = false;         // its rule computes the input's per-example gradients
  bool is_probed = false;                 // `axis` comes from the probe
};

// Every path from the losses to a parameter passes through one site or one unresolved edge.
struct CaptureSites {
  std::vector<CaptureSite> sites;  // the sites of one operator output are adjacent
  std::vector<OpEdge> unresolved_edges;
  // The outputs whose mapping the rules cannot determine.
  std::vector<Edge> outputs_to_probe;
};

class SiteFinder {
 public:
  SiteFinder(const Graph& graph, const ProvenanceAnalysis& provenance, const at::Tensor& losses,
             const std::vector<std::string>& names);

  // If `probe` is null, the result includes sites that a probe may confirm, with unset axes. Throws
  // PrivacyError if the graph shows cross-example dependence.
  CaptureSites find_sites(const Probe* probe);

 private:
  // The confidence that a tensor derives from batch data, in which case sharing it between examples
  // is cross-example dependence.
  enum class Confidence : uint8_t { kNone, kSuspected, kCertain };

  // An operator, and the producer of its input.
  using NodePair = std::pair<const Node*, const Node*>;

  // The dataflow state of a tensor, merged over its uses.
  struct AxisState {
    ExampleMapping mapping;
    Confidence confidence = Confidence::kNone;
    NodePair lost_at;  // where the mapping became unknown
  };

  // The slices that are taken from a tensor.
  struct SliceCoverage {
    std::map<int64_t, int64_t> sizes;              // element counts, by start index
    Confidence confidence = Confidence::kCertain;  // the minimum over the slices
  };

  // An output that may derive from batch data. It is tested if an upstream edge is unresolved.
  struct DependenceCandidate {
    OpEdge op;
    AxisState state;
    std::optional<int64_t> row_dim;
  };

  void traverse_graph();
  void visit_node(Node& node, const std::vector<std::optional<AxisState>>& output_states);
  void propagate_edge(const OpEdge& op, const AxisState& state);
  void propagate_known_axis(const BatchedOpEdge& op, const ExampleMapping& input_mapping,
                            Confidence confidence);
  void propagate_unknown_axis(const OpEdge& op, const AxisState& state);
  bool resolve_by_probe(const OpEdge& op, const Shape& dims, bool has_example_grads);
  // Returns the input's confidence, given the output's. `dim` is the output's batch axis, if known.
  Confidence propagate_confidence(const OpEdge& op, Confidence confidence,
                                  std::optional<int64_t> dim);
  [[nodiscard]] AxisState apply_slice_coverage(Node& node, size_t output_index,
                                               AxisState state) const;
  void merge_input_state(const OpEdge& op, AxisState state);
  [[nodiscard]] bool can_be_site(const OpEdge& op) const;
  [[nodiscard]] Shape find_shared_dims(const OpEdge& op) const;
  // Returns whether a constraint was added, so that another traversal is needed.
  bool update_constraints();
  void validate_independence() const;

  const Graph& graph_;
  const ProvenanceAnalysis& provenance_;
  Edge root_;
  int64_t example_count_;
  const std::vector<std::string>& names_;
  const Probe* probe_ = nullptr;

  // Constraints from previous traversals: inputs that contain batch data and so cannot be sites,
  // and operators with an unresolved edge upstream.
  std::set<std::pair<const Node*, size_t>> batch_inputs_;
  std::unordered_set<const Node*> downstream_of_unresolved_;

  std::unordered_map<const Node*, std::vector<std::optional<AxisState>>> states_;
  std::unordered_map<Edge, SliceCoverage> slice_coverage_;
  std::vector<DependenceCandidate> candidates_;
  CaptureSites result_;
};

}  // namespace torchlot::clipping
