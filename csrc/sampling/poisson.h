#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "csrc/random/chacha.h"
#include "csrc/sampling/batch_generator.h"

namespace torchlot {

// Poisson batches as a function of a key and a step.
//
// Each example of stream s is sampled independently with probability rates()[s]. With a
// `max_batch_size`, a sample larger than caps()[s] is truncated to a uniformly random subset of
// that size. Time and memory are proportional to the batch size, and independent of the streams'
// sizes.
class PoissonBatchGenerator : public BatchGenerator {
 public:
  PoissonBatchGenerator(Mixture mixture, double expected_batch_size,
                        std::optional<int64_t> max_batch_size, const Key& key);

  [[nodiscard]] const std::vector<double>& rates() const { return rates_; }
  // Empty without a `max_batch_size`.
  [[nodiscard]] const std::vector<int64_t>& caps() const { return caps_; }

  [[nodiscard]] std::vector<int64_t> generate_batch(uint64_t step, int64_t rank,
                                                    int64_t world_size) const override;

 private:
  void append_stream_sample(const Key& step_key, size_t stream,
                            std::vector<int64_t>& indices) const;

  Key key_;
  std::vector<double> rates_;
  std::vector<int64_t> caps_;
};

}  // namespace torchlot
