// The samplers, for C++ and TorchScript. With the same seed they give the same batches as Python's.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/data/samplers/base.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "csrc/random/keys.h"
#include "csrc/sampling/batch_generator.h"

namespace torchlot {

class SamplerCore;
struct SamplerConfig;

// A sampler's request to a dataset. It does not convert to plain indices, so that padding cannot be
// trained on without its mask: see torchlot::masked.
struct PaddedIndices {
  std::vector<size_t> indices;
  at::Tensor mask;      // true for the sampled rows
  at::Tensor stream;    // each row's stream index
  size_t dataset_size;  // that the sampler was created for

  [[nodiscard]] size_t size() const { return indices.size(); }
};

// A position in a sequence of batches. Copies share the position, so no copy repeats another's
// batches, and a retained copy can save the state of the one passed to a loader.
//
// In a forked process, an unseeded PoissonSampler generates a new key. A seeded one throws
// PrivacyError from `batch`, `take` and `next`.
class Sampler : public torch::data::samplers::Sampler<PaddedIndices> {
 public:
  // This rank's indices at `step`. It does not change the position.
  [[nodiscard]] at::Tensor batch(int64_t step) const;
  // This rank's indices at the position, which is then incremented.
  at::Tensor take();

  // The next step. It counts the batches that a loader's workers have prefetched.
  [[nodiscard]] int64_t position() const;
  // Advances to `position`. It never rewinds, since a batch may be used by only one step.
  void skip_to(int64_t position);

  [[nodiscard]] int64_t steps() const;
  [[nodiscard]] double expected_batch_size() const;

  // Begins an epoch of `steps()` batches. After `load` or `skip_to`, resumes the current epoch.
  void reset(std::optional<size_t> new_size = {}) override;
  std::optional<PaddedIndices> next(size_t batch_size = 1) override;

  // The archive holds the position and the public settings, and no key. `load` calls `skip_to`.
  void save(torch::serialize::OutputArchive& archive) const override;
  void load(torch::serialize::InputArchive& archive) override;

 protected:
  Sampler(const std::vector<Stream>& streams, const SamplerConfig& config,
          int64_t padding_multiple);

  [[nodiscard]] const SamplerCore& core() const { return *core_; }

 private:
  std::shared_ptr<SamplerCore> core_;
  int64_t padding_multiple_;
  int64_t remaining_steps_;
};

// NOLINTBEGIN(readability-redundant-member-init): they let designated initializers skip a member.
struct PoissonOptions {
  std::optional<int64_t> steps{};
  std::optional<int64_t> max_batch_size{};
  // By default the key comes from operating-system entropy. A seed that others know voids the
  // guarantee.
  std::optional<Key> seed{};
  int64_t rank = 0;
  int64_t world_size = 1;
  int64_t padding_multiple = kPoissonPaddingMultiple;
};

struct StratifiedOptions {
  std::optional<int64_t> steps{};
  std::string method = "stratified";
  std::optional<int64_t> shuffle_block_size{};
  int64_t seed = 0;
  int64_t rank = 0;
  int64_t world_size = 1;
  int64_t padding_multiple = 1;
};
// NOLINTEND(readability-redundant-member-init)

// Batches that hold each example of stream s independently with probability rates()[s].
class PoissonSampler : public Sampler {
 public:
  PoissonSampler(const std::vector<Stream>& streams, double expected_batch_size,
                 const PoissonOptions& options = {});
  PoissonSampler(int64_t size, double expected_batch_size, const PoissonOptions& options = {})
      : PoissonSampler(std::vector{Stream{.size = size}}, expected_batch_size, options) {}

  [[nodiscard]] std::vector<double> rates() const;
};

// Fixed-size batches that follow the mixture weights. They provide no privacy amplification.
class StratifiedSampler : public Sampler {
 public:
  StratifiedSampler(const std::vector<Stream>& streams, int64_t batch_size,
                    const StratifiedOptions& options = {});
  StratifiedSampler(int64_t size, int64_t batch_size, const StratifiedOptions& options = {})
      : StratifiedSampler(std::vector{Stream{.size = size}}, batch_size, options) {}
};

}  // namespace torchlot
