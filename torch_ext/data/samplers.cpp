#include "torch_ext/data/samplers.h"

#include <fmt/ranges.h>
#include <torch/serialize/archive.h>

#include "csrc/check.h"
#include "torch_ext/data/sampler_core.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

constexpr int64_t kArchiveFormat = 1;

// The archive stores all of the state but the position and the names as this string.
std::string serialize_settings(const SamplerState& state) {
  if (!state.order) {
    return fmt::format("PoissonSampler with sizes {}", state.sizes);
  }
  const auto& [batch_size, method, shuffle_block_size, seed] = *state.order;
  return fmt::format(
      "StratifiedSampler with sizes {}, shares {}, batch_size {}, method {}, shuffle_block_size {} "
      "and seed {}",
      state.sizes, state.shares, batch_size, method, shuffle_block_size.value_or(0), seed);
}

c10::IValue read_entry(torch::serialize::InputArchive& archive, const std::string& name) {
  c10::IValue value;
  const bool has_entry = archive.try_read(name, value);
  check_argument(has_entry, "the archive has no '{}': pass one that a sampler was saved to", name);
  return value;
}

}  // namespace

Sampler::Sampler(const std::vector<Stream>& streams, const SamplerConfig& config,
                 int64_t padding_multiple)
    : core_(std::make_shared<SamplerCore>(streams, config)),
      padding_multiple_(core_->resolve_padding_multiple(padding_multiple)),
      remaining_steps_(core_->steps()) {}

at::Tensor Sampler::batch(int64_t step) const {
  // There is no trainer here to make this check.
  core_->validate_not_forked();
  return core_->sample_batch(step);
}

at::Tensor Sampler::take() { return batch(core_->advance_position()); }

int64_t Sampler::position() const { return core_->position(); }

void Sampler::skip_to(int64_t position) { core_->skip_to(position); }

int64_t Sampler::steps() const { return core_->steps(); }

double Sampler::expected_batch_size() const { return core_->expected_batch_size(); }

void Sampler::reset(std::optional<size_t> new_size) {
  check_argument(!new_size, "new_size is {}, but a sampler's size is fixed: create another sampler",
                 new_size.value_or(0));
  remaining_steps_ = core_->begin_epoch();
}

std::optional<PaddedIndices> Sampler::next(size_t batch_size) {
  // With drop_last, any other value would also end the epoch at the first small batch.
  check_argument(batch_size == 1,
                 "the loader's batch_size is {}, but the sampler sets the size of each batch: omit "
                 "it from DataLoaderOptions",
                 batch_size);
  if (remaining_steps_ == 0) {
    return {};
  }
  const auto [padded, mask, stream] = core_->split_and_pad(take(), padding_multiple_, {}).front();
  --remaining_steps_;
  const auto indices = view_as_span<const int64_t>(padded);
  return PaddedIndices{.indices = {indices.begin(), indices.end()},
                       .mask = mask,
                       .stream = stream,
                       .dataset_size = static_cast<size_t>(core_->mixture().total_size())};
}

void Sampler::save(torch::serialize::OutputArchive& archive) const {
  const SamplerState state = core_->get_state();
  archive.write("format", c10::IValue(kArchiveFormat));
  archive.write("settings", c10::IValue(serialize_settings(state)));
  archive.write("position", c10::IValue(state.position));
  archive.write("names", c10::IValue(state.names));
}

void Sampler::load(torch::serialize::InputArchive& archive) {
  const int64_t format = read_entry(archive, "format").toInt();
  check_argument(format == kArchiveFormat,
                 "the archive has format {}, and this release reads format {}: upgrade torchlot",
                 format, kArchiveFormat);
  SamplerState state = core_->get_state();
  const std::string saved_settings = read_entry(archive, "settings").toStringRef();
  const std::string settings = serialize_settings(state);
  check_argument(saved_settings == settings,
                 "the archive is of a {}, and this is a {}: resume with the same settings",
                 saved_settings, settings);
  state.position = read_entry(archive, "position").toInt();
  if (c10::IValue names; archive.try_read("names", names)) {
    state.names = names.to<StreamNames>();
  }
  core_->validate_state(state);
  skip_to(state.position);
  Sampler::reset();
}

PoissonSampler::PoissonSampler(const std::vector<Stream>& streams, double expected_batch_size,
                               const PoissonOptions& options)
    : Sampler(streams,
              {.settings = PoissonSettings{.expected_batch_size = expected_batch_size,
                                           .max_batch_size = options.max_batch_size},
               .seed = options.seed,
               .steps = options.steps,
               .rank = options.rank,
               .world_size = options.world_size},
              options.padding_multiple) {}

std::vector<double> PoissonSampler::rates() const { return core().get_rates(); }

StratifiedSampler::StratifiedSampler(const std::vector<Stream>& streams, int64_t batch_size,
                                     const StratifiedOptions& options)
    : Sampler(streams,
              {.settings = StratifiedSettings{.batch_size = batch_size,
                                              .method = options.method,
                                              .shuffle_block_size = options.shuffle_block_size,
                                              .seed = std::to_string(options.seed)},
               .seed = key_from_seed(options.seed),
               .steps = options.steps,
               .rank = options.rank,
               .world_size = options.world_size},
              options.padding_multiple) {}

}  // namespace torchlot
