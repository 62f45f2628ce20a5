// A sampler's saved state, independent of its serialization format.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "csrc/sampling/streams.h"

namespace torchlot {

struct StratifiedSettings {
  int64_t batch_size = 0;
  std::string method;
  std::optional<int64_t> shuffle_block_size;
  std::string seed;  // in decimal, since a Python seed can exceed 64 bits
};

using StreamNames = std::vector<std::optional<std::string>>;

// A position, and the settings that determine the batches it refers to. It holds no secret.
struct SamplerState {
  int64_t position = 0;
  std::vector<int64_t> sizes;
  StreamNames names;  // empty in a state that was saved without names
  // These two are set only by a stratified sampler.
  std::vector<double> shares;
  std::optional<StratifiedSettings> order;
};

// Throws c10::ValueError if `saved` and `current` differ in anything but their positions.
// `mixture` is that of `current`.
void validate_compatible_states(const SamplerState& saved, const SamplerState& current,
                                const Mixture& mixture);

}  // namespace torchlot
