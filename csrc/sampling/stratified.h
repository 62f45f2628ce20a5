#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "csrc/random/chacha.h"
#include "csrc/sampling/apportionment.h"
#include "csrc/sampling/batch_generator.h"
#include "csrc/sampling/epoch_permutations.h"

namespace torchlot {

// Fixed-size batches that follow the mixture weights. They provide no privacy amplification.
//
// The method "stratified" gives each stream the floor or the ceiling of its share of every batch.
// "per_stream" fills each batch from one stream, and apportions the batches in the same way.
class StratifiedBatchGenerator : public BatchGenerator {
 public:
  StratifiedBatchGenerator(Mixture mixture, int64_t batch_size, std::string_view method,
                           std::optional<int64_t> shuffle_block_size, const Key& key);

  [[nodiscard]] std::vector<int64_t> generate_batch(uint64_t step, int64_t rank,
                                                    int64_t world_size) const override;

 private:
  [[nodiscard]] int64_t get_first_row(uint64_t step, int64_t rank, int64_t world_size) const;

  int64_t batch_size_;
  int64_t rows_per_unit_;
  Apportionment apportionment_;
  std::vector<EpochPermutations> permutations_;
};

}  // namespace torchlot
