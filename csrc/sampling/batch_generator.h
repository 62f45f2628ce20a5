#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "csrc/sampling/streams.h"

namespace torchlot {

// The default padding_multiple of Poisson batches. Fixed-size batches are not padded by default.
inline constexpr int64_t kPoissonPaddingMultiple = 32;

// Maps a step to a batch of indices. It is immutable.
//
// A global batch lists its streams in order. Its rows are assigned to the ranks round-robin, so
// each rank gets its share of every stream, and the global batch does not depend on world_size.
class BatchGenerator {
 public:
  static constexpr int64_t kMaxBatchSize = int64_t{1} << 30;

  virtual ~BatchGenerator() = default;

  [[nodiscard]] virtual std::vector<int64_t> generate_batch(uint64_t step, int64_t rank,
                                                            int64_t world_size) const = 0;
  [[nodiscard]] std::vector<int64_t> generate_global_batch(uint64_t step) const {
    return generate_batch(step, /*rank=*/0, /*world_size=*/1);
  }

  [[nodiscard]] const Mixture& mixture() const { return mixture_; }
  [[nodiscard]] double expected_batch_size() const { return expected_batch_size_; }

 protected:
  BatchGenerator(Mixture mixture, double expected_batch_size)
      : mixture_(std::move(mixture)), expected_batch_size_(expected_batch_size) {}

  Mixture mixture_;
  double expected_batch_size_;
};

}  // namespace torchlot
