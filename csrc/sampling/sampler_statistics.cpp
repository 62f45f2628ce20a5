#include "csrc/sampling/sampler_statistics.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "csrc/check.h"
#include "csrc/random/split_mix.h"
#include "csrc/sampling/padding.h"

namespace torchlot {
namespace {

constexpr double kMaxWords = 0x1p28;

void update_max_deviation(SamplerStatistics::MaxDeviation& maximum,
                          const SamplerStatistics::MaxDeviation& candidate) {
  const auto get_magnitude = [](const SamplerStatistics::MaxDeviation& deviation) {
    return std::abs(static_cast<double>(deviation.row_count) - deviation.expected_row_count);
  };
  if (maximum.row_count < 0 || get_magnitude(candidate) > get_magnitude(maximum)) {
    maximum = candidate;
  }
}

}  // namespace

SamplerStatistics::SamplerStatistics(const BatchGenerator& generator, int64_t planned_steps,
                                     int64_t world_size, int64_t padding_multiple)
    : generator_(generator),
      world_size_(world_size),
      padding_multiple_(padding_multiple),
      histories_(generator.mixture().stream_count()) {
  const Mixture& mixture = generator.mixture();
  totals_.streams.resize(mixture.stream_count());
  const auto get_expected_samples = [&](size_t stream) {
    return generator.expected_batch_size() * mixture.share(stream) *
           static_cast<double>(planned_steps);
  };
  const auto count_bitmap_words = [&](size_t stream) { return ceil_div(mixture.size(stream), 64); };
  double word_count = 2 * generator.expected_batch_size();  // this batch and the previous one
  for (size_t stream = 0; stream < mixture.stream_count(); ++stream) {
    word_count +=
        std::min(static_cast<double>(count_bitmap_words(stream)), get_expected_samples(stream));
  }
  check_argument(
      word_count <= kMaxWords,
      "simulating {} steps would take {:.1f} GiB to store the sampled indices, and the limit "
      "is 2 GiB: use fewer steps, or a smaller batch",
      planned_steps, std::ldexp(word_count, -27));
  for (size_t stream = 0; stream < mixture.stream_count(); ++stream) {
    if (const double mean = get_expected_samples(stream);
        static_cast<double>(count_bitmap_words(stream)) <= mean) {
      histories_[stream].sampled_bitmap.resize(count_bitmap_words(stream));
    } else {
      histories_[stream].sampled_indices.reserve(static_cast<size_t>(mean + (5 * std::sqrt(mean))));
    }
  }
}

// Rows are assigned round-robin, so each rank's counts follow from those of the global batch.
void SamplerStatistics::advance_to(int64_t end_step) {
  const Mixture& mixture = generator_.mixture();
  for (; step_ < end_step; ++step_) {
    const std::vector<int64_t> batch = generator_.generate_global_batch(step_);
    auto begin = batch.begin();
    for (size_t stream = 0; stream < mixture.stream_count(); ++stream) {
      const int64_t stream_end = mixture.offset(stream) + mixture.size(stream);
      const auto end = std::find_if(begin, batch.end(), [&](int64_t i) { return i >= stream_end; });
      if (begin != end) {
        record_examples(stream, {begin, end});
      }
      record_deviation(stream, end - begin);
      begin = end;
    }
    const int64_t extra_row_count = std::ssize(batch) % world_size_;
    record_padding((std::ssize(batch) / world_size_) + 1, extra_row_count);
    record_padding(std::ssize(batch) / world_size_, world_size_ - extra_row_count);
  }
}

std::vector<int64_t> SamplerStatistics::count_distinct() {
  std::vector<int64_t> counts;
  for (History& history : histories_) {
    std::vector<int64_t>& indices = history.sampled_indices;
    std::ranges::sort(indices);
    indices.erase(std::ranges::unique(indices).begin(), indices.end());
    counts.push_back(std::ssize(indices));
    for (const uint64_t word : history.sampled_bitmap) {
      counts.back() += std::popcount(word);
    }
  }
  return counts;
}

void SamplerStatistics::record_examples(size_t stream, std::span<const int64_t> indices) {
  auto& [sampled_bitmap, sampled_indices, previous_batch] = histories_[stream];
  StreamCounts& counts = totals_.streams[stream];
  if (sampled_bitmap.empty()) {
    sampled_indices.insert(sampled_indices.end(), indices.begin(), indices.end());
  } else {
    for (const int64_t index : indices) {
      const uint64_t example = index - generator_.mixture().offset(stream);
      sampled_bitmap[example / 64] |= uint64_t{1} << (example % 64);
    }
  }
  const auto size = static_cast<double>(generator_.mixture().size(stream));
  if (!previous_batch.empty() && size > 1) {
    double distance = 0;
    for (const int64_t index : indices) {
      const int64_t partner =
          scale_to_range(split_mix(0, ++counts.pair_count), std::ssize(previous_batch));
      distance += static_cast<double>(std::abs(index - previous_batch[partner]));
    }
    counts.distance_sum += distance / ((size - (1 / size)) / 3);
  }
  previous_batch.assign(indices.begin(), indices.end());
  counts.sampled_count += std::ssize(indices);
}

void SamplerStatistics::record_deviation(size_t stream, int64_t row_count) {
  const double share = generator_.mixture().share(stream) * generator_.expected_batch_size();
  update_max_deviation(
      totals_.global_deviation,
      {.step = step_, .stream = stream, .row_count = row_count, .expected_row_count = share});
  const double rank_share = share / static_cast<double>(world_size_);
  for (const int64_t rank_row_count : {row_count / world_size_, ceil_div(row_count, world_size_)}) {
    update_max_deviation(totals_.rank_deviation, {.step = step_,
                                                  .stream = stream,
                                                  .row_count = rank_row_count,
                                                  .expected_row_count = rank_share});
  }
  const double drift = static_cast<double>(totals_.streams[stream].sampled_count) -
                       (share * static_cast<double>(step_ + 1));
  totals_.max_drift = std::max(totals_.max_drift, std::abs(drift));
}

void SamplerStatistics::record_padding(int64_t row_count, int64_t rank_count) {
  if (rank_count > 0) {
    const int64_t padded_length = get_padded_length(row_count, padding_multiple_);
    totals_.padding_row_count += (padded_length - row_count) * rank_count;
    totals_.padded_lengths.insert(padded_length);
  }
}

}  // namespace torchlot
