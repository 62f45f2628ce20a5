// The implementation behind the Python, TorchScript and C++ samplers.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "csrc/random/keys.h"
#include "csrc/sampling/batch_generator.h"
#include "torch_ext/data/sampler_state.h"

namespace torchlot {

struct PoissonSettings {
  double expected_batch_size = 0;
  std::optional<int64_t> max_batch_size;
};

struct SamplerConfig {
  std::variant<PoissonSettings, StratifiedSettings> settings;
  std::optional<Key> seed;
  std::optional<int64_t> steps;
  int64_t rank = 0;
  int64_t world_size = 1;
  // Returns a new key that is equal on all ranks. Unseeded samplers with world_size > 1 require it.
  std::function<Key()> generate_shared_key;
};

// Padded indices, the mask of the sampled rows, and each row's stream index.
using PaddedMicrobatch = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

// A key, and a position in the sequence of batches that the key determines. It is thread-safe.
class SamplerCore {
 public:
  SamplerCore(std::vector<Stream> streams, SamplerConfig config);

  [[nodiscard]] const Mixture& mixture() const { return initial_generator_->mixture(); }
  [[nodiscard]] double expected_batch_size() const {
    return initial_generator_->expected_batch_size();
  }
  [[nodiscard]] int64_t steps() const { return steps_; }
  [[nodiscard]] std::vector<double> get_shares() const;
  // These two require PoissonSettings.
  [[nodiscard]] const std::vector<double>& get_rates() const;
  [[nodiscard]] const std::vector<int64_t>& get_caps() const;

  // This rank's indices at `step`, and those of all ranks. Neither changes the position. In a
  // forked process, an unseeded sampler first generates a new key.
  [[nodiscard]] at::Tensor sample_batch(int64_t step);
  [[nodiscard]] at::Tensor sample_global_batch(uint64_t step);
  // A generator for simulations. It has a new key if this sampler is unseeded, so that it reveals
  // none of the secret batches.
  [[nodiscard]] std::unique_ptr<BatchGenerator> create_simulation_generator() const;
  // Throws PrivacyError if a seeded Poisson sampler was created in another process.
  void validate_not_forked() const;

  // Validates `padding_multiple`, or returns the default for this type of sampler.
  [[nodiscard]] int64_t resolve_padding_multiple(std::optional<int64_t> padding_multiple) const;
  // Splits `indices` into microbatches, and pads each without exceeding `microbatch_size`.
  [[nodiscard]] std::vector<PaddedMicrobatch> split_and_pad(
      const at::Tensor& indices, int64_t padding_multiple,
      std::optional<int64_t> microbatch_size) const;

  [[nodiscard]] int64_t position() const;
  // Returns the position, and then increments it.
  int64_t advance_position();
  // Sets the position from which the next epoch resumes. Only `seek` can rewind.
  void seek(int64_t position);
  void skip_to(int64_t position);

  // Records that the first `step_count` batches were used by private steps, and moves past the
  // largest count recorded so far. No batch is then used twice, even after a rewind.
  void skip_consumed_steps(int64_t step_count);
  [[nodiscard]] int64_t consumed_step_count() const;

  // Returns the number of batches in the next epoch. That is `steps()`, unless the position was set
  // by `seek` or `skip_to`, in which case it is the remainder of that epoch.
  int64_t begin_epoch();

  [[nodiscard]] SamplerState get_state() const;
  // Throws c10::ValueError unless `state.position` refers to the same batches in this sampler.
  void validate_state(const SamplerState& state) const;

 private:
  [[nodiscard]] bool is_poisson() const;
  [[nodiscard]] Key generate_key() const;
  [[nodiscard]] std::unique_ptr<BatchGenerator> create_generator(Mixture mixture,
                                                                 const Key& key) const;
  [[nodiscard]] std::shared_ptr<const BatchGenerator> get_generator();

  SamplerConfig config_;
  // Provides the properties that do not depend on the key, without locking.
  std::shared_ptr<const BatchGenerator> initial_generator_;
  int64_t steps_;

  mutable std::mutex mutex_;  // guards the members below
  std::shared_ptr<const BatchGenerator> generator_;
  int64_t key_process_id_;
  int64_t position_ = 0;
  int64_t resume_position_ = 0;
  int64_t consumed_step_count_ = 0;
};

}  // namespace torchlot
