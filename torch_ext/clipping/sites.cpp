#include "torch_ext/clipping/sites.h"

#include <fmt/format.h>

#include <numeric>
#include <ranges>

#include "torch_ext/clipping/privacy_error.h"

namespace torchlot::clipping {
namespace {

ExampleMapping propagate_mapping(const Rule& rule, const OpEdge& op, const ExampleMapping& mapping,
                                 int64_t example_count) {
  if (mapping.single_example) {
    ExampleMapping input_mapping =
        rule.infer_batch_axis ? rule.infer_batch_axis(op, *mapping.single_example, example_count)
                              : kUnknownMapping;
    input_mapping.single_example = mapping.single_example;
    return input_mapping;
  }
  if (rule.preserves_element_order &&
      c10::multiply_integers(op.input_shape) == c10::multiply_integers(op.output_shape)) {
    return mapping;
  }
  const auto axis = mapping.find_axis(op.output_shape, example_count);
  return axis && rule.propagate_batch_axis ? rule.propagate_batch_axis({op, *axis})
                                           : kUnknownMapping;
}

// Whether the input derives from batch data, given that the output does. If not, the input may be a
// table or a weight.
bool is_input_batch_data(const OpEdge& op, const Rule& rule) {
  return (rule.propagate_batch_axis || rule.preserves_element_order) && !rule.is_lookup &&
         op.input_index < rule.first_partial_input;
}

// Matches a scalar broadcast to all losses, or a score for each pair of examples.
bool suggests_dependence(const BatchedOpEdge& op, const Rule& rule) {
  const int64_t example_count = op.axis.example_count;
  return rule.preserves_element_order ? op.output_shape == Shape{example_count}
                                      : op.output_shape == Shape{example_count, example_count};
}

}  // namespace

SiteFinder::SiteFinder(const Graph& graph, const ProvenanceAnalysis& provenance,
                       const at::Tensor& losses, const std::vector<std::string>& names)
    : graph_(graph),
      provenance_(provenance),
      root_(torch::autograd::impl::gradient_edge(losses)),
      example_count_(losses.numel()),
      names_(names) {}

CaptureSites SiteFinder::find_sites(const Probe* probe) {
  probe_ = probe;
  traverse_graph();
  bool has_new_constraints = update_constraints();
  validate_independence();
  for (; has_new_constraints; has_new_constraints = update_constraints()) {
    traverse_graph();
  }
  return std::move(result_);
}

void SiteFinder::traverse_graph() {
  states_.clear();
  slice_coverage_.clear();
  candidates_.clear();
  result_ = {};
  auto& root_states = states_[root_.function.get()];
  root_states.resize(root_.function->num_inputs());
  root_states[root_.input_nr] = {.mapping = {.stride = 1}, .confidence = Confidence::kCertain};
  for (Node* node : graph_.nodes()) {
    if (const auto entry = states_.find(node); entry != states_.end()) {
      visit_node(*node, entry->second);
    }
  }
}

void SiteFinder::visit_node(Node& node,
                            const std::vector<std::optional<AxisState>>& output_states) {
  if (const auto parameter_index = graph_.get_parameter_index(node)) {
    throw PrivacyError(fmt::format(
        "Cannot clip {}: it is not shared by all examples. Its rows correspond to row indices of "
        "the batch, which are arbitrary in a sampled batch. Broadcast it over the batch, or index "
        "it by an id that is stored in each record.",
        names_[*parameter_index]));
  }
  for (size_t index = 0; index < output_states.size(); ++index) {
    if (const std::optional<AxisState>& merged = output_states[index]) {
      const AxisState state = apply_slice_coverage(node, index, *merged);
      for (const OpEdge& op : provenance_.get_op_edges(node, index)) {
        propagate_edge(op, state);
        if (!state.mapping.is_known() && state.confidence == Confidence::kCertain) {
          candidates_.push_back({.op = op, .state = state});
        }
      }
    }
  }
}

void SiteFinder::propagate_edge(const OpEdge& op, const AxisState& state) {
  const ExampleMapping& mapping = state.mapping;
  const ExampleMapping input_mapping =
      propagate_mapping(provenance_.get_node_rule(*op.node), op, mapping, example_count_);
  if (mapping.single_example) {
    if (op.input_is_weight && can_be_site(op)) {
      result_.sites.push_back({{op, {}}, mapping.single_example});
    } else {
      // A table's sizes can match the batch by coincidence.
      const Confidence confidence =
          input_mapping.stride ? Confidence::kSuspected : Confidence::kNone;
      merge_input_state(op, {.mapping = input_mapping,
                             .confidence = propagate_confidence(op, confidence, std::nullopt)});
    }
    return;
  }
  const auto axis = mapping.find_axis(op.output_shape, example_count_);
  const Confidence confidence =
      std::min(state.confidence,
               input_mapping.is_from_indices ? Confidence::kSuspected : Confidence::kCertain);
  // Weights with a batch axis are rejected, so that must not result from a coincidence.
  if (input_mapping.stride && (confidence == Confidence::kCertain || !op.input_is_weight)) {
    merge_input_state(
        op, {.mapping = {.stride = input_mapping.stride},
             .confidence = axis ? propagate_confidence(op, confidence, axis->dim) : confidence});
  } else if (input_mapping.single_example && !(op.input_is_weight && can_be_site(op))) {
    merge_input_state(op, {.mapping = input_mapping});
  } else if (axis) {
    propagate_known_axis({op, *axis}, input_mapping, confidence);
  } else {
    propagate_unknown_axis(op, state);
  }
}

// The output's mapping is known, and the input's is not.
void SiteFinder::propagate_known_axis(const BatchedOpEdge& op, const ExampleMapping& input_mapping,
                                      Confidence confidence) {
  const Rule& rule = provenance_.get_node_rule(*op.node);
  const bool has_vjp =
      !op.input_is_weight && input_mapping.is_shared && provenance_.supports_vjp(op.input_edge());
  // The shared operand of a product may be batch data, as in pooling by a one-hot matrix.
  const bool is_broadcast = rule.preserves_element_order || op.node->num_outputs() == 1;
  const bool is_site = op.input_is_weight ||
                       downstream_of_unresolved_.contains(op.input_edge().function.get()) ||
                       (has_vjp && (is_broadcast || !provenance_.has_lookups(op.input_edge())));
  if (is_site && can_be_site(op)) {
    result_.sites.push_back(
        {op, std::nullopt, input_mapping.is_shared && rule.has_example_grads() && op.is_real()});
  } else if (input_mapping.is_shared) {
    const bool is_suspect = !has_vjp && suggests_dependence(op, rule);
    merge_input_state(op, {.confidence = is_suspect ? Confidence::kSuspected : Confidence::kNone});
  } else {
    confidence = is_input_batch_data(op, rule) ? confidence : Confidence::kNone;
    merge_input_state(op, {.confidence = propagate_confidence(op, confidence, op.axis.dim)});
  }
}

// The output's mapping is unknown.
void SiteFinder::propagate_unknown_axis(const OpEdge& op, const AxisState& state) {
  const Rule& rule = provenance_.get_node_rule(*op.node);
  Shape dims = find_shared_dims(op);
  const bool is_shared = !dims.empty();
  if (op.input_is_weight && can_be_site(op)) {
    if (!is_shared) {
      dims.resize(op.output_rank());
      std::ranges::iota(dims, 0);
    }
    if (!resolve_by_probe(op, dims, is_shared && rule.has_example_grads())) {
      result_.unresolved_edges.push_back(op);
      // A layer has one output row per input row.
      if (is_shared) {
        const bool has_rows = op.output_rank() == 2 && dims.size() == 1;
        candidates_.push_back({.op = op,
                               .state = state,
                               .row_dim = has_rows ? std::optional(dims.front()) : std::nullopt});
      }
    }
    return;
  }
  // A broadcast input may be a position embedding or a per-example scale. Only the probe can
  // distinguish them.
  const bool is_resolved = is_shared && rule.preserves_element_order && can_be_site(op) &&
                           provenance_.supports_vjp(op.input_edge()) &&
                           resolve_by_probe(op, dims, rule.has_example_grads());
  if (!is_resolved) {
    const Confidence confidence =
        is_input_batch_data(op, rule) && !is_shared ? state.confidence : Confidence::kNone;
    merge_input_state(op, {.confidence = propagate_confidence(op, confidence, std::nullopt),
                           .lost_at = state.lost_at});
  }
}

bool SiteFinder::resolve_by_probe(const OpEdge& op, const Shape& dims, bool has_example_grads) {
  if (probe_ == nullptr) {
    if (const Edge output = op.output_edge();
        result_.outputs_to_probe.empty() || result_.outputs_to_probe.back() != output) {
      result_.outputs_to_probe.push_back(output);
    }
    if (op.input_is_weight) {
      result_.sites.push_back({{op, {}}, std::nullopt, has_example_grads, /*is_probed=*/true});
    }
    return op.input_is_weight;
  }
  return std::ranges::any_of(dims, [&](int64_t dim) {
    const std::optional<ExampleAxis>& axis = probe_->find_axis(op.output_edge(), dim);
    if (axis) {
      result_.sites.push_back({{op, *axis}, std::nullopt, has_example_grads, /*is_probed=*/true});
    }
    return axis.has_value();
  });
}

SiteFinder::Confidence SiteFinder::propagate_confidence(const OpEdge& op, Confidence confidence,
                                                        std::optional<int64_t> dim) {
  const Rule& rule = provenance_.get_node_rule(*op.node);
  if (!rule.get_slice_info || confidence == Confidence::kNone) {
    return confidence;
  }
  const SliceInfo slice = rule.get_slice_info(op);
  if (dim && dim != slice.output_dim) {
    return confidence;
  }
  SliceCoverage& coverage = slice_coverage_[op.input_edge()];
  int64_t& size = coverage.sizes[slice.start];
  size = std::max(size, c10::multiply_integers(op.output_shape));
  coverage.confidence = std::min(coverage.confidence, confidence);
  return Confidence::kNone;
}

// Rows that no slice covers may be legitimately shared, like prototypes encoded with the batch.
SiteFinder::AxisState SiteFinder::apply_slice_coverage(Node& node, size_t output_index,
                                                       AxisState state) const {
  const auto entry = slice_coverage_.find({node.getptr(), static_cast<uint32_t>(output_index)});
  if (entry == slice_coverage_.end()) {
    return state;
  }
  const SliceCoverage& coverage = entry->second;
  const auto sizes = std::views::values(coverage.sizes);
  if (std::accumulate(sizes.begin(), sizes.end(), int64_t{0}) >=
      c10::multiply_integers(get_output_shape(node, output_index))) {
    state.confidence = std::max(state.confidence, coverage.confidence);
  } else if (state.confidence == Confidence::kNone) {
    // No use maps those rows to an example, and a NaN in one must not drop another example.
    state.mapping.stride.reset();
  }
  return state;
}

void SiteFinder::merge_input_state(const OpEdge& op, AxisState state) {
  const Edge& edge = op.input_edge();
  auto& output_states = states_[edge.function.get()];
  output_states.resize(edge.function->num_inputs());
  std::optional<AxisState>& previous = output_states[edge.input_nr];
  if (previous) {
    state = {.mapping = previous->mapping.intersect(state.mapping),
             .confidence = std::max(previous->confidence, state.confidence),
             .lost_at = previous->lost_at.first != nullptr ? previous->lost_at : state.lost_at};
  }
  if (!state.mapping.is_known() && state.lost_at.first == nullptr) {
    state.lost_at = {op.node, edge.function.get()};
  }
  previous = state;
}

bool SiteFinder::can_be_site(const OpEdge& op) const {
  return !batch_inputs_.contains({op.node, op.input_index});
}

// Returns the output dimensions along which every index uses the entire input.
Shape SiteFinder::find_shared_dims(const OpEdge& op) const {
  const Rule& rule = provenance_.get_node_rule(*op.node);
  Shape dims;
  if (!rule.propagate_batch_axis || (rule.is_lookup && !op.input_is_weight)) {
    return dims;
  }
  for (int64_t dim = 0; dim < op.output_rank(); ++dim) {
    const int64_t size = op.output_shape[dim];
    if ((size > 1 || op.input_is_weight) &&
        rule.propagate_batch_axis({op, {.dim = dim, .run_length = 1, .example_count = size}})
            .is_shared) {
      dims.push_back(dim);
    }
  }
  return dims;
}

bool SiteFinder::update_constraints() {
  const size_t previous_count = batch_inputs_.size() + downstream_of_unresolved_.size();
  for (const OpEdge& op : result_.unresolved_edges) {
    downstream_of_unresolved_.insert(op.node);
  }
  // A site downstream of a tensor that is also reached by another path would count that tensor's
  // sites twice.
  std::unordered_set<const Node*> downstream_of_visited;
  for (const Node* node : std::views::reverse(graph_.nodes())) {
    if (states_.contains(node) || has_input_in(downstream_of_visited, *node)) {
      downstream_of_visited.insert(node);
    }
    if (has_input_in(downstream_of_unresolved_, *node)) {
      downstream_of_unresolved_.insert(node);
    }
  }
  for (const CaptureSite& site : result_.sites) {
    if (downstream_of_visited.contains(site.input_edge().function.get())) {
      batch_inputs_.emplace(site.node, site.input_index);
    }
  }
  return batch_inputs_.size() + downstream_of_unresolved_.size() > previous_count;
}

void SiteFinder::validate_independence() const {
  std::vector<const DependenceCandidate*> candidates;
  std::vector<ProbeQuery> queries;
  for (const Confidence confidence : {Confidence::kCertain, Confidence::kSuspected}) {
    for (const DependenceCandidate& candidate : candidates_) {
      if (candidate.state.confidence == confidence &&
          downstream_of_unresolved_.contains(candidate.op.node)) {
        candidates.push_back(&candidate);
        queries.push_back({.output = candidate.op.output_edge(), .row_dim = candidate.row_dim});
      }
    }
  }
  const auto shared_index = queries.empty() ? std::nullopt : probe_->find_first_shared(queries);
  if (!shared_index) {
    return;
  }
  const DependenceCandidate& candidate = *candidates[*shared_index];
  const auto [consumer, producer] =
      candidate.state.lost_at.first != nullptr
          ? candidate.state.lost_at
          : NodePair{candidate.op.node, candidate.op.input_edge().function.get()};
  const std::string message = fmt::format(
      "Cannot clip {}: the model or the loss has cross-example dependence, where {} consumes the "
      "output of {}. Several examples' losses depend on the same rows of the batch. Each loss must "
      "depend only on its own example: remove statistics, sums, comparisons and attention across "
      "the batch, and check each `dim` and `batch_first` argument. For a mean over tokens, use "
      "torchlot.token_cross_entropy.",
      names_[graph_.find_upstream_parameter(*candidate.op.input_edge().function)],
      get_node_name(*consumer), get_node_name(*producer));
  if (candidate.state.confidence == Confidence::kCertain) {
    throw PrivacyError(message);
  }
  throw InseparableError(message +
                         " If those rows belong to no example, pass one example at a time.");
}

}  // namespace torchlot::clipping
