// Selects how each parameter's per-example gradients are computed.
#pragma once

#include <string>
#include <vector>

#include "torch_ext/clipping/sites.h"

namespace torchlot::clipping {

// Ordered from fastest to slowest. A parameter takes the slowest path that any of its uses needs.
enum class ClippingPath : uint8_t {
  kFast,        // by rules, for the entire batch at once
  kFromSites,   // by autograd, one example at a time, starting at the parameter's sites
  kFromLosses,  // by autograd, one example at a time, starting at the losses
};

struct PlannedSite : CaptureSite {
  bool feeds_fast_path = false;  // rules propagate its per-example gradients to the parameters
  bool feeds_slow_path = false;  // the path of an upstream parameter is kFromSites
};

struct ParameterPlan {
  ClippingPath path = ClippingPath::kFast;
  size_t use_count = 0;  // on the fast path, the number of graph paths to it from the sites
  std::string method;    // the description that explain() prints
};

struct Plan {
  std::vector<PlannedSite> sites;
  // The outputs of the sites with no other site upstream, where the backward pass ends.
  std::vector<Edge> backward_targets;
  std::vector<ParameterPlan> parameters;
};

// Throws PrivacyError, with the parameter's name, if the plan would bypass a backward hook.
Plan create_plan(const Graph& graph, const ProvenanceAnalysis& provenance,
                 const CaptureSites& sites, const std::vector<std::string>& names);

// Throws PrivacyError for the first operator that its rule reports as unsupported.
void validate_operators(const Graph& graph, const ProvenanceAnalysis& provenance,
                        const std::vector<std::string>& names);

}  // namespace torchlot::clipping
