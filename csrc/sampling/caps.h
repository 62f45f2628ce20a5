#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "csrc/sampling/streams.h"

namespace torchlot {

// Divides `max_batch_size` among the streams so that their truncation probabilities are as equal as
// integer caps allow. Every stream with a positive rate gets at least one row.
std::vector<int64_t> allocate_caps(const Mixture& mixture, std::span<const double> rates,
                                   int64_t max_batch_size);

}  // namespace torchlot
