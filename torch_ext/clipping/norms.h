// Per-example gradient norms, with a bound on their rounding error.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <span>
#include <vector>

#include "csrc/kernels/norm_status.h"
#include "torch_ext/clipping/example_grads.h"
#include "torch_ext/clipping/graph.h"

namespace torchlot::clipping {

// Terms that sum to one parameter's gradients: one dense or recomputed term, or else at most one
// term of outer products followed by at most one of coalesced sparse rows.
using Terms = std::span<const ExampleGrads>;

// The fraction of the clip norm that is reserved for errors in an example's norm.
//
// It depends on the dtypes only. A margin that followed each error bound would change with the
// method, which one record can decide, and would then change every other example's contribution.
double get_clip_margin(const Graph& graph, const at::Tensor& losses);

// Accumulates each example's squared norm over the parameters, without synchronizing. The factors
// are kept for the sums anyway, so most of the work waits for `finalize` and takes few launches.
class NormAccumulator {
 public:
  explicit NormAccumulator(const at::Tensor& losses);

  void add(Terms terms);
  void finalize();

  [[nodiscard]] int64_t example_count() const { return example_count_; }
  // float64, on the parameters' device.
  [[nodiscard]] const at::TensorOptions& options() const { return options_; }

  // `max_norm` is the clip norm less the fraction `margin`.
  [[nodiscard]] NormView get_view(double max_norm, double margin) const;

 private:
  void add_exact(const at::Tensor& values);
  void flush_exact();
  void add_single_rows(const ExampleGrads& products);
  void add_from_grams(const ExampleGrads& products, const ExampleGrads* sparse_rows);
  void add_cross_terms(const ExampleGrads& products, const ExampleGrads& sparse_rows,
                       double error_coefficient);
  NormParts* get_totals();

  int64_t example_count_;
  at::TensorOptions options_;
  std::vector<at::Tensor> pending_values_;
  std::array<std::vector<FactorPair>, 2> pending_pairs_;  // float32 and bfloat16
  std::vector<Factor> single_rows_;          // two for each product, with those in bfloat16 first
  std::vector<at::Tensor> pending_factors_;  // keeps the memory of those lists alive
  // The members of NormView. Each is undefined if it has no contribution.
  at::Tensor exact_norms_;
  at::Tensor totals_;
  at::Tensor factor_norms_;
  int64_t bfloat16_pairs_ = 0;
  int64_t max_rows_ = 1;
  bool has_long_factors_ = false;
  bool supports_float_scaling_ = true;
};

}  // namespace torchlot::clipping
