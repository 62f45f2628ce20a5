// Maps the rows of a tensor to examples with extra backward passes, where no rule applies.
//
// A backward pass is linear, and scaling by a signed power of two is exact. If each loss has such a
// weight, a row's gradient is scaled by the weight of its example. Each pass therefore reads one
// digit of the example index. The result is valid for one batch only.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "torch_ext/clipping/backward.h"
#include "torch_ext/clipping/example_mapping.h"

namespace torchlot::clipping {

struct ProbeQuery {
  Edge output;
  std::optional<int64_t> row_dim;  // set to query the rows of a matrix instead of its elements
};

class Probe {
 public:
  // Runs the backward passes. `max_norm` includes the loss scale of `pass`.
  Probe(const Graph& graph, const BackwardPass& pass, std::vector<Edge> outputs, double max_norm);

  // Maps the slices along `dim` to examples. Empty if a slice is shared or not finite.
  [[nodiscard]] const std::optional<ExampleAxis>& find_axis(const Edge& output, int64_t dim) const;

  // Returns the index of the first query in whose tensor two examples' losses depend on the same
  // element. It runs separate passes with weights of 0 and 1, so rounding cannot affect it.
  [[nodiscard]] std::optional<size_t> find_first_shared(
      const std::vector<ProbeQuery>& queries) const;

  // A very large gradient can hide other examples' contributions to a row in its rounding error,
  // and they would matter once it is clipped. If `largest_norm` is that large, this repeats the
  // pass with `clip_factors` as weights. If the rows do not scale accordingly, it returns false,
  // and `find_axis` returns nothing from then on.
  bool verify_mapping(const at::Tensor& clip_factors, double largest_norm);

 private:
  [[nodiscard]] std::vector<at::Tensor> compute_gradients(const std::vector<Edge>& outputs,
                                                          const at::Tensor& loss_weights) const;
  [[nodiscard]] std::optional<ExampleAxis> match_rows(size_t output_index, int64_t dim) const;

  BackwardPass pass_;
  std::vector<Edge> outputs_;
  std::unordered_map<Edge, size_t> output_indices_;
  int64_t example_count_;
  int64_t radix_;
  double max_norm_;
  double tolerance_;
  double underflow_threshold_;  // smaller rows have too few significant bits to be matched
  std::vector<at::Tensor> unweighted_grads_;
  std::vector<std::vector<at::Tensor>> weighted_grads_;  // indexed by digit, then by output
  mutable std::map<std::pair<size_t, int64_t>, std::optional<ExampleAxis>> axes_;
  bool is_valid_ = true;
};

}  // namespace torchlot::clipping
