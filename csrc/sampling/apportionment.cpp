#include "csrc/sampling/apportionment.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <queue>
#include <utility>

namespace torchlot {

Apportionment::Apportionment(const Mixture& mixture, int64_t unit_count)
    : stream_count_(mixture.stream_count()) {
  // Scaling by a power of two keeps integer weights exact, and brings the total near 2^62.
  const int exponent = 61 - std::ilogb(mixture.total_weight());
  std::vector<uint64_t> weights(stream_count_);
  for (size_t stream = 0; stream < stream_count_; ++stream) {
    weights[stream] = std::llround(std::ldexp(mixture.weight(stream), exponent));
    denominator_ += weights[stream];
  }
  for (const uint64_t weight : weights) {
    const Uint128 share = Uint128{weight} * unit_count;
    nodes_.push_back({.integer_part = static_cast<int64_t>(share / denominator_),
                      .numerator = static_cast<uint64_t>(share % denominator_)});
  }
  std::vector<size_t> roots(stream_count_);
  std::ranges::iota(roots, 0);
  for (bool counts_round_downs = false; roots.size() > 1;
       counts_round_downs = !counts_round_downs) {
    roots = merge_least_frequent(roots, counts_round_downs);
  }
}

std::vector<Apportionment::Quota> Apportionment::compute_quotas(uint64_t step) const {
  const Node& root = nodes_.back();
  std::vector<Quota> quotas;
  quotas.reserve(std::min<size_t>(stream_count_, root.integer_part + 1));
  // The shares sum to an integer, so the root rounds up at every step or at none.
  const uint64_t round_ups_per_step = root.numerator / denominator_;
  collect_quotas(nodes_.size() - 1, step, round_ups_per_step * step,
                 round_ups_per_step * (step + 1), quotas);
  std::ranges::sort(quotas, {}, &Quota::stream);
  return quotas;
}

// A child inherits a proportional part of its parent's error, and rounding adds half a unit.
double Apportionment::compute_drift_bound() const {
  std::vector<double> bounds(nodes_.size());
  for (size_t parent = nodes_.size() - 1; parent >= stream_count_; --parent) {
    const Node& node = nodes_[parent];
    const auto merged_frequency =
        static_cast<double>(get_frequency(parent, node.splits_round_downs));
    for (const size_t child : {node.left, node.right}) {
      const auto child_frequency =
          static_cast<double>(get_frequency(child, node.splits_round_downs));
      bounds[child] = child_frequency == 0 ? 0
                                           : (bounds[parent] * child_frequency / merged_frequency) +
                                                 (child_frequency < merged_frequency ? 0.5 : 0);
    }
  }
  return *std::max_element(bounds.begin(), bounds.begin() + stream_count_);
}

uint64_t Apportionment::get_frequency(size_t node_index, bool counts_round_downs) const {
  return counts_round_downs ? denominator_ - nodes_[node_index].numerator
                            : nodes_[node_index].numerator;
}

// Merges the two least frequent nodes while their sum is at most denominator_, as in Huffman
// coding. Frequencies then grow geometrically towards the root, so a stream inherits little error
// from distant ancestors.
std::vector<size_t> Apportionment::merge_least_frequent(const std::vector<size_t>& roots,
                                                        bool counts_round_downs) {
  using Entry = std::pair<uint64_t, size_t>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> min_heap;
  for (const size_t root : roots) {
    min_heap.emplace(get_frequency(root, counts_round_downs), root);
  }
  std::vector<size_t> unmerged;
  while (!min_heap.empty()) {
    const auto [left_frequency, left] = min_heap.top();
    min_heap.pop();
    if (min_heap.empty() || left_frequency + min_heap.top().first > denominator_) {
      unmerged.push_back(left);
      continue;
    }
    const size_t right = min_heap.top().second;
    const uint64_t merged_frequency = left_frequency + min_heap.top().first;
    min_heap.pop();
    min_heap.emplace(merged_frequency, nodes_.size());
    nodes_.push_back(
        {.integer_part =
             nodes_[left].integer_part + nodes_[right].integer_part + (counts_round_downs ? 1 : 0),
         .numerator = counts_round_downs ? denominator_ - merged_frequency : merged_frequency,
         .left = left,
         .right = right,
         .splits_round_downs = counts_round_downs});
  }
  return unmerged;
}

// The left child's round-ups in the first `step_count` steps, given the node's `round_up_count`.
uint64_t Apportionment::count_left_round_ups(const Node& node, uint64_t round_up_count,
                                             uint64_t step_count) const {
  const uint64_t child_frequency = get_frequency(node.left, node.splits_round_downs);
  const uint64_t merged_frequency =
      child_frequency + get_frequency(node.right, node.splits_round_downs);
  const uint64_t event_count =
      node.splits_round_downs ? step_count - round_up_count : round_up_count;
  const uint64_t left_event_count =
      child_frequency == 0 ? 0
                           : static_cast<uint64_t>(((Uint128{event_count} * child_frequency) +
                                                    (merged_frequency / 2)) /
                                                   merged_frequency);
  return node.splits_round_downs ? step_count - left_event_count : left_event_count;
}

void Apportionment::collect_quotas(size_t node_index, uint64_t step, uint64_t round_ups_before,
                                   uint64_t round_ups_after, std::vector<Quota>& quotas) const {
  const Node& node = nodes_[node_index];
  const int64_t unit_count =
      node.integer_part + static_cast<int64_t>(round_ups_after - round_ups_before);
  if (unit_count == 0) {
    return;
  }
  if (node_index < stream_count_) {
    quotas.push_back({.stream = node_index,
                      .unit_count = unit_count,
                      .prior_unit_count = (Uint128{step} * node.integer_part) + round_ups_before});
    return;
  }
  const uint64_t left_before = count_left_round_ups(node, round_ups_before, step);
  const uint64_t left_after = count_left_round_ups(node, round_ups_after, step + 1);
  collect_quotas(node.left, step, left_before, left_after, quotas);
  // Children that split round-downs together have one more round-up per step than their parent.
  const uint64_t carry = node.splits_round_downs ? 1 : 0;
  collect_quotas(node.right, step, round_ups_before + (carry * step) - left_before,
                 round_ups_after + (carry * (step + 1)) - left_after, quotas);
}

}  // namespace torchlot
