#pragma once

#include <cstdint>
#include <vector>

#include "csrc/random/split_mix.h"
#include "csrc/sampling/streams.h"

namespace torchlot {

// Apportions `unit_count` units among the streams at any step, without state. A unit is a row, or
// an entire batch.
//
// Each stream gets the floor or the ceiling of its share, so the only choice is the steps at which
// it rounds up. Two streams whose fractional parts sum to at most 1 never round up together: they
// merge into one node and split its round-ups. Two that sum to more never round down together, and
// split round-downs instead. The merges form a tree whose root has no fractional part. Each split
// rounds a cumulative count once, so errors do not accumulate over steps.
class Apportionment {
 public:
  struct Quota {
    size_t stream;
    int64_t unit_count;
    Uint128 prior_unit_count;  // summed over all earlier steps
  };

  Apportionment(const Mixture& mixture, int64_t unit_count);

  // The nonzero quotas at `step`, in stream order. Streams with a zero quota cost no time.
  [[nodiscard]] std::vector<Quota> compute_quotas(uint64_t step) const;

  // An upper bound on the distance between a stream's cumulative count and its exact share.
  [[nodiscard]] double compute_drift_bound() const;

 private:
  // A node's share is integer_part + numerator / denominator_. The first nodes are the streams.
  struct Node {
    int64_t integer_part;
    uint64_t numerator;
    size_t left = 0;
    size_t right = 0;
    bool splits_round_downs = false;
  };

  // How often a node rounds up, or down, in denominator_ steps.
  [[nodiscard]] uint64_t get_frequency(size_t node_index, bool counts_round_downs) const;
  std::vector<size_t> merge_least_frequent(const std::vector<size_t>& roots,
                                           bool counts_round_downs);
  [[nodiscard]] uint64_t count_left_round_ups(const Node& node, uint64_t round_up_count,
                                              uint64_t step_count) const;
  void collect_quotas(size_t node_index, uint64_t step, uint64_t round_ups_before,
                      uint64_t round_ups_after, std::vector<Quota>& quotas) const;

  size_t stream_count_;
  uint64_t denominator_ = 0;
  std::vector<Node> nodes_;
};

}  // namespace torchlot
