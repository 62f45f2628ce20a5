#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <vector>

#include "csrc/sampling/batch_generator.h"

namespace torchlot {

// Generates batches from step 0, and accumulates statistics over all ranks.
class SamplerStatistics {
 public:
  struct StreamCounts {
    int64_t sampled_count = 0;
    // Each example is paired with a random one from the stream's previous batch. `distance_sum`
    // sums their index distances, in units of the mean distance between two random examples.
    int64_t pair_count = 0;
    double distance_sum = 0;
  };

  // The row count that deviated most from its stream's share of a batch.
  struct MaxDeviation {
    int64_t step = 0;
    size_t stream = 0;
    int64_t row_count = -1;
    double expected_row_count = 0;
  };

  struct Totals {
    std::vector<StreamCounts> streams;
    MaxDeviation global_deviation;
    MaxDeviation rank_deviation;
    double max_drift = 0;
    int64_t padding_row_count = 0;
    std::set<int64_t> padded_lengths;
  };

  // `generator` must outlive this object. `planned_steps` only selects how sampled indices are
  // stored.
  SamplerStatistics(const BatchGenerator& generator, int64_t planned_steps, int64_t world_size,
                    int64_t padding_multiple);

  void advance_to(int64_t end_step);

  [[nodiscard]] const Totals& totals() const { return totals_; }

  // The number of distinct examples sampled from each stream.
  [[nodiscard]] std::vector<int64_t> count_distinct();

 private:
  // The sampled indices, as a bitmap or as a list, whichever is smaller.
  struct History {
    std::vector<uint64_t> sampled_bitmap;
    std::vector<int64_t> sampled_indices;
    std::vector<int64_t> previous_batch;
  };

  void record_examples(size_t stream, std::span<const int64_t> indices);
  void record_deviation(size_t stream, int64_t row_count);
  void record_padding(int64_t row_count, int64_t rank_count);

  const BatchGenerator& generator_;
  int64_t world_size_;
  int64_t padding_multiple_;
  int64_t step_ = 0;
  std::vector<History> histories_;
  Totals totals_;
};

}  // namespace torchlot
