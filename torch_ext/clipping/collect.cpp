#include "torch_ext/clipping/collect.h"

#include <span>

namespace torchlot::clipping {
namespace {

// Propagates each site's per-example gradients to the parameters that its input derives from.
struct GradientCollector {
  const Graph& graph;
  const Plan& plan;
  NormAccumulator& norms;
  CollectedGrads collected;

  // All of `sites` have the same output, whose gradient is `grad`.
  InputGrads on_gradient(std::span<const PlannedSite> sites, const at::Tensor& grad) {
    const Rule& rule = get_rule(*sites.front().node);
    PreparedGrads prepared;
    for (const PlannedSite& site : sites) {
      std::optional<ExampleGrads> grads;
      if (site.has_example_grads) {
        if (rule.prepare_grads && !prepared.compute_example_grads) {
          prepared = rule.prepare_grads(site, grad);
        }
        grads = rule.prepare_grads ? prepared.compute_example_grads(site)
                                   : rule.compute_example_grads(site, grad);
        if (site.feeds_slow_path || !is_parameter_or_cast(site.input_edge())) {
          grads = grads->materialize();
        }
        // A custom function may still modify a saved input between the norm and the weighted sum.
        if (!graph.custom_function_nodes().empty()) {
          grads = grads->clone();
        }
        if (site.feeds_fast_path) {
          propagate_to_parameters(site.input_edge(), *grads);
        }
      }
      if (site.feeds_slow_path) {
        collected.slow_path_roots.push_back(
            {.site = &site, .input_grads = grads, .output_grad = grads ? at::Tensor() : grad});
      }
    }
    return std::move(prepared.input_grads);
  }

  // Autocast puts a cast between a parameter and its site.
  [[nodiscard]] bool is_parameter_or_cast(const Edge& edge) const {
    const Node& node = *edge.function;
    return dynamic_cast<const nodes::ToCopyBackward0*>(&node) != nullptr
               ? is_parameter_or_cast(node.next_edge(0))
               : graph.get_parameter_index(node).has_value();
  }

  void propagate_to_parameters(const Edge& edge, const ExampleGrads& grads) {
    Node& node = *edge.function;
    if (const auto parameter_index = graph.get_parameter_index(node)) {
      const ParameterPlan& parameter_plan = plan.parameters[*parameter_index];
      ParameterGrads& sum = collected.parameters[*parameter_index];
      if (parameter_plan.path == ClippingPath::kFast &&
          sum.add(grads) == parameter_plan.use_count && !grads.is_deferred()) {
        sum.finalize_norm(norms);
      }
      return;
    }
    for (size_t input_index = 0; input_index < node.num_outputs(); ++input_index) {
      if (graph.find_upstream_parameter(node.next_edge(input_index))) {
        const OpEdge op = OpEdge::create(node, input_index, edge.input_nr);
        propagate_to_parameters(op.input_edge(), get_rule(node).compute_vjp(op, grads));
      }
    }
  }
};

}  // namespace

CollectedGrads collect_site_grads(const Graph& graph, const Plan& plan, const BackwardPass& pass,
                                  NormAccumulator& norms) {
  std::vector<Edge> outputs;
  std::vector<std::span<const PlannedSite>> groups;
  for (const PlannedSite& site : plan.sites) {
    if (Edge output_edge = site.output_edge(); outputs.empty() || outputs.back() != output_edge) {
      outputs.push_back(std::move(output_edge));
      groups.emplace_back(&site, 1);
    } else {
      groups.back() = {groups.back().data(), groups.back().size() + 1};
    }
  }
  GradientCollector collector{
      .graph = graph,
      .plan = plan,
      .norms = norms,
      .collected = {.parameters = std::vector<ParameterGrads>(plan.parameters.size())}};
  pass.run_with_hooks(outputs, plan.backward_targets,
                      [&](size_t output_index, const at::Tensor& grad) {
                        return collector.on_gradient(groups[output_index], grad);
                      });

  // Finalize the parameters with a use that is deferred, or that received no gradient.
  for (ParameterGrads& parameter : collector.collected.parameters) {
    parameter.finalize_norm(norms);
  }
  return std::move(collector.collected);
}

}  // namespace torchlot::clipping
