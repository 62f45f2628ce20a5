#include "torch_ext/clipping/batch.h"

#include <ATen/ATen.h>

#include <cmath>

#include "csrc/kernels/clip_math.h"
#include "torch_ext/backend.h"
#include "torch_ext/clipping/privacy_error.h"
#include "torch_ext/clipping/products.h"
#include "torch_ext/clipping/slow_path.h"
#include "torch_ext/rows.h"

namespace torchlot::clipping {
namespace {

// Adds `combine` of the defined parts, each as a batch of one, to their sums.
template <typename Combine>
void add_rows(std::vector<at::Tensor>& sums, const std::vector<at::Tensor>& parts,
              at::TensorList params, Combine combine) {
  std::vector<at::Tensor> rows;
  for (const at::Tensor& part : parts) {
    if (part.defined()) {
      rows.push_back(part.unsqueeze(0));
    }
  }
  if (rows.empty()) {
    return;
  }
  const std::vector<at::Tensor> combined = combine(rows);
  auto next = combined.begin();
  for (size_t i = 0; i < parts.size(); ++i) {
    if (parts[i].defined()) {
      accumulate(sums[i], (next++)->to(widen_type(params[i].scalar_type())));
    }
  }
}

// An upload synchronizes unless it is from pinned memory. The caller's own pinned memory may be
// overwritten before the GPU reads it.
std::optional<at::Tensor> move_mask(const std::optional<at::Tensor>& mask, c10::Device device) {
  if (mask && mask->is_cpu() && device.is_cuda()) {
    return at::empty(mask->sizes(), mask->options().pinned_memory(true))
        .copy_(*mask)
        .to(device, at::kBool, /*non_blocking=*/true);
  }
  return mask ? mask->to(device).contiguous() : mask;
}

// The slow path stores one example's gradient at a time, so the host clips each as it comes.
void run_slow_path(const BatchJob& job, const SlowPath& slow_path, ClippedBatch& batch) {
  const ClipLimit limit = job.settings.limit;
  const double loss_scale = job.settings.loss_scale;
  const at::Tensor fast_norms = batch.clip_factors.get_norms().cpu();
  const at::Tensor slow_norms = at::zeros_like(fast_norms);
  const at::Tensor is_included =
      job.mask ? fast_norms.isfinite() & job.mask->cpu() : fast_norms.isfinite();
  for (int64_t example = 0; example < fast_norms.numel(); ++example) {
    if (!view_as_span<const bool>(is_included)[example]) {
      continue;
    }
    const SingleExampleGrad gradient = slow_path.compute_gradient(example);
    view_as_span<double>(slow_norms)[example] = gradient.norm;
    const double norm = std::hypot(view_as_span<const double>(fast_norms)[example], gradient.norm);
    const double factor = compute_clip_factor(norm, limit.max_norm * loss_scale, limit.epsilon);
    add_rows(batch.slow_path_sums, gradient.parts, job.params, [&](const auto& rows) {
      return compute_weighted_row_sums(
          rows, at::full({1}, factor / loss_scale, rows.front().options().dtype(at::kDouble)));
    });
  }
  batch.clip_factors.include_slow_path(slow_norms);
  batch.max_slow_path_norm = slow_norms.nan_to_num(INFINITY, INFINITY).max().item<double>();
}

ClippedBatch run_plan(const BatchJob& job, const Plan& plan, bool is_probed) {
  const bool has_slow_path = std::ranges::any_of(
      plan.parameters, [](const ParameterPlan& each) { return each.path != ClippingPath::kFast; });
  NormAccumulator norms(job.pass.losses);
  CollectedGrads collected = collect_site_grads(
      job.graph, plan, has_slow_path || is_probed ? job.pass.with_retained_graph() : job.pass,
      norms);
  norms.finalize();
  ClipFactors clip_factors(std::move(norms), collected.parameters,
                           move_mask(job.mask, job.pass.losses.device()), job.settings);
  ClippedBatch batch{.parameters = std::move(collected.parameters),
                     .clip_factors = std::move(clip_factors),
                     .slow_path_sums = std::vector<at::Tensor>(job.params.size()),
                     .has_slow_path = has_slow_path};
  if (has_slow_path) {
    run_slow_path(
        job, SlowPath(job.graph, plan, job.pass, job.params, std::move(collected.slow_path_roots)),
        batch);
  }
  return batch;
}

ClippedBatch run_with_probe(const BatchJob& job, const ProvenanceAnalysis& provenance,
                            SiteFinder& finder, const CaptureSites& sites) {
  Probe probe(job.graph, job.pass, sites.outputs_to_probe,
              job.settings.limit.max_norm * job.pass.scale);
  const auto run = [&] {
    const Plan plan = create_plan(job.graph, provenance, finder.find_sites(&probe), job.names);
    return run_plan(job, plan, /*is_probed=*/true);
  };
  ClippedBatch batch = run();
  const double max_norm = std::max(batch.clip_factors.get_estimated_norms().max().item<double>(),
                                   batch.max_slow_path_norm);
  if (probe.verify_mapping(batch.clip_factors.get_factors(kBatchedExamples).cpu(), max_norm)) {
    return batch;
  }
  return run();
}

}  // namespace

ClippedBatch clip_batch(const BatchJob& job) {
  if (job.graph.has_nested_tensors()) {
    throw InseparableError(
        "Clipping cannot follow examples through nested tensors. Pad them, or pass one example at "
        "a time, as DPTrainer does.");
  }
  const ProvenanceAnalysis provenance(job.graph);
  validate_operators(job.graph, provenance, job.names);
  SiteFinder finder(job.graph, provenance, job.pass.losses, job.names);
  const CaptureSites sites = finder.find_sites(nullptr);
  Plan plan = create_plan(job.graph, provenance, sites, job.names);
  ClippedBatch batch = sites.outputs_to_probe.empty()
                           ? run_plan(job, plan, /*is_probed=*/false)
                           : run_with_probe(job, provenance, finder, sites);
  // The probe's results depend on the data, so they are not reported.
  for (ParameterPlan& parameter : plan.parameters) {
    batch.methods.push_back(std::move(parameter.method));
  }
  return batch;
}

void add_single_example(std::vector<at::Tensor>& sums, const std::vector<at::Tensor>& gradient,
                        at::TensorList params, const ClipSettings& settings,
                        const std::optional<at::Tensor>& mask) {
  add_rows(sums, gradient, params, [&](std::vector<at::Tensor> rows) {
    for (at::Tensor& row : rows) {
      row = settings.loss_scale == 1 ? row : widen_tensor(row) / settings.loss_scale;
    }
    return compute_clipped_row_sums(rows, move_mask(mask, rows.front().device()), settings.limit);
  });
}

}  // namespace torchlot::clipping
