#include "torch_ext/clipping/plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <ranges>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "torch_ext/clipping/privacy_error.h"

namespace torchlot::clipping {
namespace {

class Planner {
 public:
  Planner(const Graph& graph, const ProvenanceAnalysis& provenance,
          const std::vector<std::string>& names)
      : graph_(graph), provenance_(provenance), names_(names), diagnostics_(names.size()) {
    plan_.parameters.resize(names.size());
  }

  Plan build(const CaptureSites& capture) && {
    for (const CaptureSite& site : capture.sites) {
      validate_no_hooks(*site.node, /*are_tensor_hooks_run=*/true);
      const bool is_fast = site.has_example_grads && provenance_.supports_vjp(site.input_edge()) &&
                           !can_overflow_in_single_example(site);
      plan_.sites.push_back({site, is_fast});
      if (is_fast) {
        count_uses(site.input_edge(), site);
      } else {
        assign_slow_path(site, ClippingPath::kFromSites);
      }
    }
    for (const OpEdge& op : capture.unresolved_edges) {
      assign_slow_path(op, ClippingPath::kFromLosses);
    }
    if (std::ranges::any_of(plan_.parameters, [](const auto& parameter_plan) {
          return parameter_plan.path != ClippingPath::kFast;
        })) {
      mark_slow_path_sites();
    }
    find_backward_targets();
    for (size_t parameter_index = 0; parameter_index < diagnostics_.size(); ++parameter_index) {
      plan_.parameters[parameter_index].method =
          describe_method(plan_.parameters[parameter_index].path, diagnostics_[parameter_index]);
    }
    return std::move(plan_);
  }

 private:
  struct PlanDiagnostics {
    std::set<std::string> fast_sites;
    std::set<std::string> slow_sites;
    bool is_probed = false;
  };

  static std::string describe_method(ClippingPath path, const PlanDiagnostics& diagnostics) {
    if (path != ClippingPath::kFast) {
      return fmt::format("slow path, one example at a time, from {}",
                         fmt::join(diagnostics.slow_sites, " and "));
    }
    if (diagnostics.fast_sites.empty()) {
      return "unused";
    }
    return fmt::format(
        "fast path, at {}{}", fmt::join(diagnostics.fast_sites, " and "),
        diagnostics.is_probed ? ", if the probe finds each row's example; else slow" : "");
  }

  // In a batch of one, an input that is not classified as weights is treated as an activation, so
  // the example is dropped if that gradient overflows float16. The slow path behaves identically.
  static bool can_overflow_in_single_example(const CaptureSite& site) {
    const Edge& edge = site.input_edge();
    if (site.input_is_weight || edge.function->input_metadata(edge.input_nr).dtype() != at::kHalf) {
      return false;
    }
    // Position embeddings and attention biases receive the output gradient unchanged. Before the
    // probe has run, `example_count` is 0 and this is assumed.
    const std::string name = get_node_name(*site.node);
    const bool is_copy = (name == "AddBackward0" || name == "ExpandBackward0") &&
                         (site.axis.example_count == 0 ||
                          c10::multiply_integers(site.input_shape) * site.axis.example_count ==
                              c10::multiply_integers(site.output_shape));
    return !is_copy;
  }

  void count_uses(const Edge& edge, const CaptureSite& site) {
    Node& node = *edge.function;
    if (const auto parameter_index = graph_.get_parameter_index(node)) {
      ++plan_.parameters[*parameter_index].use_count;
      diagnostics_[*parameter_index].fast_sites.insert(get_node_name(*site.node));
      diagnostics_[*parameter_index].is_probed |= site.is_probed;
      return;
    }
    validate_no_hooks(node, /*are_tensor_hooks_run=*/false);
    for (const Edge& input : node.next_edges()) {
      if (graph_.find_upstream_parameter(input)) {
        count_uses(input, site);
      }
    }
  }

  void assign_slow_path(const OpEdge& op, ClippingPath path) {
    std::vector<const Edge*> pending{&op.input_edge()};
    std::unordered_set<const Node*> visited;
    while (!pending.empty()) {
      const Edge& edge = *pending.back();
      pending.pop_back();
      if (!graph_.find_upstream_parameter(edge) || !visited.insert(edge.function.get()).second) {
        continue;
      }
      if (const auto parameter_index = graph_.get_parameter_index(*edge.function)) {
        plan_.parameters[*parameter_index].path =
            std::max(plan_.parameters[*parameter_index].path, path);
        diagnostics_[*parameter_index].slow_sites.insert(get_node_name(*op.node));
      }
      for (const Edge& input : edge.function->next_edges()) {
        pending.push_back(&input);
      }
    }
  }

  void mark_slow_path_sites() {
    std::unordered_set<const Node*> downstream_of_slow;
    for (const Node* node : std::views::reverse(graph_.nodes())) {
      const auto parameter_index = graph_.get_parameter_index(*node);
      if (parameter_index ? plan_.parameters[*parameter_index].path == ClippingPath::kFromSites
                          : has_input_in(downstream_of_slow, *node)) {
        downstream_of_slow.insert(node);
      }
    }
    for (PlannedSite& site : plan_.sites) {
      site.feeds_slow_path = downstream_of_slow.contains(site.input_edge().function.get());
    }
  }

  // Autograd does not compute the weight gradients that such a hook would modify.
  void validate_no_hooks(Node& node, bool are_tensor_hooks_run) const {
    if (!node.pre_hooks().empty() || !node.post_hooks().empty() ||
        (!are_tensor_hooks_run && !node.tensor_pre_hooks().empty())) {
      throw PrivacyError(fmt::format(
          "Cannot clip {}: {} has a backward hook, which clipping would bypass. Remove the hook.",
          names_[graph_.find_upstream_parameter(node)], get_node_name(node)));
    }
  }

  void find_backward_targets() {
    std::unordered_map<const Node*, size_t> site_outputs;
    for (const CaptureSite& site : plan_.sites) {
      site_outputs.emplace(site.node, site.output_index);
    }
    std::unordered_set<const Node*> executed_nodes;
    for (Node* node : std::views::reverse(graph_.nodes())) {
      const bool has_upstream_site = has_input_in(executed_nodes, *node);
      const auto site = site_outputs.find(node);
      if (has_upstream_site || site != site_outputs.end()) {
        executed_nodes.insert(node);
        if (!has_upstream_site) {
          plan_.backward_targets.emplace_back(node->getptr(), site->second);
        }
      }
    }
  }

  const Graph& graph_;
  const ProvenanceAnalysis& provenance_;
  const std::vector<std::string>& names_;
  std::vector<PlanDiagnostics> diagnostics_;
  Plan plan_;
};

}  // namespace

Plan create_plan(const Graph& graph, const ProvenanceAnalysis& provenance,
                 const CaptureSites& sites, const std::vector<std::string>& names) {
  return Planner(graph, provenance, names).build(sites);
}

void validate_operators(const Graph& graph, const ProvenanceAnalysis& provenance,
                        const std::vector<std::string>& names) {
  for (const Node* node : graph.nodes()) {
    const Rule& rule = provenance.get_node_rule(*node);
    if (const std::string_view reason =
            rule.get_unsupported_reason ? rule.get_unsupported_reason(*node) : "";
        !reason.empty()) {
      throw PrivacyError(fmt::format("Cannot clip {}: {} {}",
                                     names[graph.find_upstream_parameter(*node)],
                                     get_node_name(*node), reason));
    }
  }
}

}  // namespace torchlot::clipping
