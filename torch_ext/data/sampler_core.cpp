#include "torch_ext/data/sampler_core.h"

#include <ATen/EmptyTensor.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "csrc/check.h"
#include "csrc/sampling/padding.h"
#include "csrc/sampling/poisson.h"
#include "csrc/sampling/stratified.h"
#include "torch_ext/clipping/privacy_error.h"
#include "torch_ext/ops/ops.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

constexpr int64_t kMaxPosition = int64_t{1} << 62;

void validate_position(int64_t position) {
  check_argument(position >= 0 && position <= kMaxPosition,
                 "position is {}: use an integer from 0 to 2^62", position);
}

// Bypasses the dispatcher, whose overhead is comparable to sampling a small batch.
at::Tensor allocate_indices(int64_t count) { return at::detail::empty_cpu({count}, at::kLong); }

at::Tensor copy_to_tensor(const std::vector<int64_t>& indices) {
  at::Tensor tensor = allocate_indices(std::ssize(indices));
  std::ranges::copy(indices, tensor.data_ptr<int64_t>());
  return tensor;
}

}  // namespace

SamplerCore::SamplerCore(std::vector<Stream> streams, SamplerConfig config)
    : config_(std::move(config)), key_process_id_(getpid()) {
  check_argument(config_.rank >= 0 && config_.rank < config_.world_size,
                 "rank is {} and world_size is {}: use a rank from 0 to world_size - 1",
                 config_.rank, config_.world_size);
  check_argument(config_.steps.value_or(1) >= 1, "steps is {}: use an integer, at least 1",
                 config_.steps.value_or(1));
  Mixture validated_mixture(std::move(streams));
  generator_ = initial_generator_ = create_generator(std::move(validated_mixture), generate_key());
  const double epoch_steps = std::ceil(mixture().epoch_size() / expected_batch_size());
  steps_ = config_.steps.value_or(
      static_cast<int64_t>(std::clamp(epoch_steps, 1.0, double{kMaxPosition})));
}

std::vector<double> SamplerCore::get_shares() const {
  std::vector<double> shares(mixture().stream_count());
  for (size_t stream = 0; stream < shares.size(); ++stream) {
    shares[stream] = mixture().share(stream);
  }
  return shares;
}

const std::vector<double>& SamplerCore::get_rates() const {
  return dynamic_cast<const PoissonBatchGenerator&>(*initial_generator_).rates();
}

const std::vector<int64_t>& SamplerCore::get_caps() const {
  return dynamic_cast<const PoissonBatchGenerator&>(*initial_generator_).caps();
}

at::Tensor SamplerCore::sample_batch(int64_t step) {
  check_argument(step >= 0, "step is {}: use an integer, at least 0", step);
  return copy_to_tensor(get_generator()->generate_batch(step, config_.rank, config_.world_size));
}

at::Tensor SamplerCore::sample_global_batch(uint64_t step) {
  return copy_to_tensor(get_generator()->generate_global_batch(step));
}

std::unique_ptr<BatchGenerator> SamplerCore::create_simulation_generator() const {
  return create_generator(mixture(), config_.seed ? *config_.seed : key_from_entropy());
}

void SamplerCore::validate_not_forked() const {
  // A seeded sampler never changes `key_process_id_`, so this needs no lock.
  if (is_poisson() && config_.seed && key_process_id_ != getpid()) {
    throw PrivacyError(
        "This seeded sampler was made before a fork, so it would repeat the parent process's "
        "batches: omit seed, or create the sampler in this process");
  }
}

int64_t SamplerCore::resolve_padding_multiple(std::optional<int64_t> padding_multiple) const {
  const int64_t multiple = padding_multiple.value_or(is_poisson() ? kPoissonPaddingMultiple : 1);
  check_argument(multiple >= 1 && multiple <= kMaxPaddingMultiple,
                 "padding_multiple is {}: use an integer from 1 to {}", multiple,
                 kMaxPaddingMultiple);
  return multiple;
}

std::vector<PaddedMicrobatch> SamplerCore::split_and_pad(
    const at::Tensor& indices, int64_t padding_multiple,
    std::optional<int64_t> microbatch_size) const {
  std::vector<PaddedMicrobatch> microbatches;
  for (const at::Tensor& chunk :
       microbatch_size ? indices.split(*microbatch_size) : std::vector{indices}) {
    auto [padded, mask] = pad_to_multiple(chunk, padding_multiple);
    if (microbatch_size && padded.numel() > *microbatch_size) {
      padded = padded.narrow(0, 0, *microbatch_size);
      mask = mask.narrow(0, 0, *microbatch_size);
    }
    const at::Tensor streams = allocate_indices(padded.numel());
    mixture().find_streams(view_as_span<const int64_t>(padded), view_as_span<int64_t>(streams));
    microbatches.emplace_back(padded, mask, streams);
  }
  return microbatches;
}

int64_t SamplerCore::position() const {
  const std::scoped_lock lock(mutex_);
  return position_;
}

int64_t SamplerCore::advance_position() {
  const std::scoped_lock lock(mutex_);
  return position_++;
}

void SamplerCore::seek(int64_t position) {
  validate_position(position);
  const std::scoped_lock lock(mutex_);
  resume_position_ = position_ = position;
}

void SamplerCore::skip_to(int64_t position) {
  validate_position(position);
  const std::scoped_lock lock(mutex_);
  resume_position_ = position_ = std::max(position_, position);
}

void SamplerCore::skip_consumed_steps(int64_t step_count) {
  validate_position(step_count);
  const std::scoped_lock lock(mutex_);
  consumed_step_count_ = std::max(consumed_step_count_, step_count);
  position_ = std::max(position_, consumed_step_count_);
}

int64_t SamplerCore::consumed_step_count() const {
  const std::scoped_lock lock(mutex_);
  return consumed_step_count_;
}

int64_t SamplerCore::begin_epoch() {
  const std::scoped_lock lock(mutex_);
  const int64_t remaining_steps = steps_ - (position_ % steps_);
  if (position_ == resume_position_) {
    return remaining_steps;
  }
  // An abandoned epoch is skipped and not restarted, since a restart would repeat its batches. An
  // epoch too long to skip is in effect infinite, and continues.
  if (remaining_steps < steps_ && remaining_steps < kMaxPosition - position_) {
    position_ += remaining_steps;
  }
  return steps_;
}

SamplerState SamplerCore::get_state() const {
  SamplerState state{.position = position()};
  for (const Stream& stream : mixture().streams()) {
    state.sizes.push_back(stream.size);
    state.names.push_back(stream.name);
  }
  if (!is_poisson()) {
    state.shares = get_shares();
    state.order = std::get<StratifiedSettings>(config_.settings);
  }
  return state;
}

void SamplerCore::validate_state(const SamplerState& state) const {
  validate_compatible_states(state, get_state(), mixture());
  validate_position(state.position);
}

bool SamplerCore::is_poisson() const {
  return std::holds_alternative<PoissonSettings>(config_.settings);
}

Key SamplerCore::generate_key() const {
  if (config_.seed) {
    return *config_.seed;
  }
  if (config_.world_size == 1) {
    return key_from_entropy();
  }
  if (!config_.generate_shared_key) {
    throw PrivacyError(fmt::format(
        "world_size is {} and there is no seed. Ranks with different keys would sample some "
        "examples twice: give every rank the same secret seed",
        config_.world_size));
  }
  return config_.generate_shared_key();
}

std::unique_ptr<BatchGenerator> SamplerCore::create_generator(Mixture mixture,
                                                              const Key& key) const {
  if (const auto* poisson = std::get_if<PoissonSettings>(&config_.settings)) {
    return std::make_unique<PoissonBatchGenerator>(std::move(mixture), poisson->expected_batch_size,
                                                   poisson->max_batch_size, key);
  }
  const auto& stratified = std::get<StratifiedSettings>(config_.settings);
  return std::make_unique<StratifiedBatchGenerator>(std::move(mixture), stratified.batch_size,
                                                    stratified.method,
                                                    stratified.shuffle_block_size, key);
}

std::shared_ptr<const BatchGenerator> SamplerCore::get_generator() {
  std::unique_lock lock(mutex_);
  if (!config_.seed && key_process_id_ != getpid()) {
    // `generate_shared_key` acquires Python's GIL, which could deadlock under this lock.
    lock.unlock();
    std::unique_ptr<BatchGenerator> generator = create_generator(mixture(), generate_key());
    lock.lock();
    if (key_process_id_ != getpid()) {
      generator_ = std::move(generator);
      key_process_id_ = getpid();
    }
  }
  return generator_;
}

}  // namespace torchlot
