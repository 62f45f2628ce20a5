#include "csrc/sampling/poisson.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "csrc/check.h"
#include "csrc/kernels/cpu/random_simd.h"
#include "csrc/random/keys.h"
#include "csrc/sampling/caps.h"

namespace torchlot {
namespace {

static_assert(Mixture::kMaxExamples <= int64_t{1} << Geometric::kMaxGapBits);

// Moves a uniformly random subset of `indices` to the front, preserving order (selection sampling).
void select_random_subset(std::span<int64_t> indices, size_t subset_size, UniformIntegers uniform) {
  size_t kept_count = 0;
  for (size_t index = 0; kept_count < subset_size; ++index) {
    if (uniform.sample_below(indices.size() - index) < subset_size - kept_count) {
      indices[kept_count++] = indices[index];
    }
  }
}

}  // namespace

PoissonBatchGenerator::PoissonBatchGenerator(Mixture mixture, double expected_batch_size,
                                             std::optional<int64_t> max_batch_size, const Key& key)
    : BatchGenerator(std::move(mixture), expected_batch_size), key_(key) {
  check_argument(expected_batch_size > 0 && expected_batch_size <= kMaxBatchSize,
                 "expected_batch_size is {}: use a positive number, at most 2^30",
                 expected_batch_size);
  for (size_t stream = 0; stream < mixture_.stream_count(); ++stream) {
    const double expected_row_count = mixture_.share(stream) * expected_batch_size;
    const auto size = static_cast<double>(mixture_.size(stream));
    const double rate = expected_row_count > 0 ? expected_row_count / size : 0;
    // The tolerance accepts a rate of exactly 1 despite rounding error in the share.
    check_argument(rate <= 1 + 1e-12,
                   "expected_batch_size={} requires {} to supply {:g} examples per batch, but it "
                   "has {}, so its "
                   "rate would be {:g}, above 1: lower expected_batch_size{}",
                   expected_batch_size, mixture_.describe_stream(stream), expected_row_count, size,
                   rate, mixture_.stream_count() > 1 ? " or that stream's weight" : "");
    rates_.push_back(std::min(rate, 1.0));
  }
  if (max_batch_size) {
    caps_ = allocate_caps(mixture_, rates_, *max_batch_size);
  }
}

std::vector<int64_t> PoissonBatchGenerator::generate_batch(uint64_t step, int64_t rank,
                                                           int64_t world_size) const {
  std::vector<int64_t> indices;
  indices.reserve(
      static_cast<size_t>(expected_batch_size_ + (4 * std::sqrt(expected_batch_size_))) +
      std::tuple_size_v<cpu::GapBuffer>);
  const Key step_key = derive_key(key_, Purpose::kSampling, step);
  for (size_t stream = 0; stream < mixture_.stream_count(); ++stream) {
    const size_t stream_start = indices.size();
    append_stream_sample(step_key, stream, indices);
    if (!caps_.empty() && std::cmp_greater(indices.size() - stream_start, caps_[stream])) {
      const UniformIntegers uniform(derive_key(key_, Purpose::kTruncation, step), stream);
      select_random_subset(std::span(indices).subspan(stream_start), caps_[stream], uniform);
      indices.resize(stream_start + caps_[stream]);
    }
  }
  if (world_size > 1) {
    size_t kept_count = 0;
    for (int64_t i = rank; i < std::ssize(indices); i += world_size) {
      indices[kept_count++] = indices[i];
    }
    indices.resize(kept_count);
  }
  return indices;
}

// The gaps between consecutive sampled indices are geometrically distributed.
void PoissonBatchGenerator::append_stream_sample(const Key& step_key, size_t stream,
                                                 std::vector<int64_t>& indices) const {
  if (rates_[stream] == 0) {
    return;
  }
  const Geometric distribution(rates_[stream]);
  const int64_t end = mixture_.offset(stream) + mixture_.size(stream);
  int64_t next_index = mixture_.offset(stream);
  cpu::GapBuffer buffer;
  cpu::TileAddress address{.key = &step_key, .nonce = stream, .tile = 0};
  while (true) {
    const std::span<int64_t> gaps = cpu::dispatch_isa(
        [&](auto isa) { return cpu::generate_gaps<isa()>(address, distribution, buffer); });
    // Converts the gaps to indices in place.
    auto gap = gaps.begin();
    for (; gap != gaps.end() && *gap < end - next_index; ++gap) {
      *gap += next_index;
      next_index = *gap + 1;
    }
    indices.insert(indices.end(), gaps.begin(), gap);
    if (gap != gaps.end()) {
      return;
    }
  }
}

}  // namespace torchlot
