#include "csrc/sampling/caps.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "csrc/check.h"
#include "csrc/sampling/batch_generator.h"

namespace torchlot {
namespace {

// Exceeds the score of any cap that can truncate a batch.
constexpr double kNoTruncationScore = 1e7;

// The z for which a standard normal exceeds z as often as Binomial(trials, rate) exceeds `cap`.
//
// This is the saddlepoint approximation r*, with a continuity correction. Unlike (cap - mean) /
// stddev, it is accurate in the far tail of a stream whose mean is below one row. Unlike a sum over
// the tail, it takes constant time and cannot underflow.
double compute_tail_score(double trial_count, double rate, int64_t cap) {
  const double threshold = static_cast<double>(cap) + 0.5;
  if (threshold > trial_count) {
    return kNoTruncationScore + threshold - trial_count;
  }
  rate = std::clamp(rate, 1e-200, 1 - 1e-9);
  const double mean = trial_count * rate;
  const double log_success_ratio = std::log1p((threshold - mean) / mean);
  const double log_failure_ratio = std::log1p((mean - threshold) / (trial_count * (1 - rate)));
  const double deviance =
      2 * ((threshold * log_success_ratio) + ((trial_count - threshold) * log_failure_ratio));
  const double signed_root = std::copysign(std::sqrt(std::max(deviance, 0.0)), threshold - mean);
  const double stddev = std::sqrt(threshold * (1 - (threshold / trial_count)));
  if (std::abs(signed_root) < 1e-3) {
    return signed_root + ((1 - (2 * rate)) / (6 * stddev));  // the limit as signed_root -> 0
  }
  const double wald = 2 * std::sinh((log_success_ratio - log_failure_ratio) / 2) * stddev;
  return signed_root + (std::log(wald / signed_root) / signed_root);
}

// The smallest cap in [low, high] whose tail score is at least `score`, or else `high`.
int64_t find_min_cap(double trial_count, double rate, double score, int64_t low, int64_t high) {
  while (low < high) {
    const int64_t middle = std::midpoint(low, high);
    if (compute_tail_score(trial_count, rate, middle) < score) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

int64_t sum_caps(const std::vector<int64_t>& caps) { return std::reduce(caps.begin(), caps.end()); }

}  // namespace

std::vector<int64_t> allocate_caps(const Mixture& mixture, std::span<const double> rates,
                                   int64_t max_batch_size) {
  // Bisection for the highest score that every stream can reach narrows these bounds.
  std::vector<int64_t> lower_caps;
  std::vector<int64_t> upper_caps;
  for (const double rate : rates) {
    lower_caps.push_back(rate > 0 ? 1 : 0);
    upper_caps.push_back(rate > 0 ? max_batch_size : 0);
  }
  check_argument(
      max_batch_size >= sum_caps(lower_caps) && max_batch_size <= BatchGenerator::kMaxBatchSize,
      "max_batch_size is {}: use at least {} (one row per stream), and at most 2^30",
      max_batch_size, sum_caps(lower_caps));

  double low = -kNoTruncationScore;
  double high = kNoTruncationScore + BatchGenerator::kMaxBatchSize;
  for (int iteration = 0; iteration < 80; ++iteration) {
    const double score = std::midpoint(low, high);
    std::vector<int64_t> caps(rates.size());
    for (size_t stream = 0; stream < caps.size(); ++stream) {
      // The accountant uses the size of the neighbouring dataset, which has one more example.
      const auto trial_count = static_cast<double>(mixture.size(stream) + 1);
      caps[stream] =
          find_min_cap(trial_count, rates[stream], score, lower_caps[stream], upper_caps[stream]);
    }
    const bool fits = sum_caps(caps) <= max_batch_size;
    (fits ? low : high) = score;
    (fits ? lower_caps : upper_caps) = std::move(caps);
  }
  // Ties for the remaining rows are resolved in stream order.
  int64_t remaining_rows = max_batch_size - sum_caps(lower_caps);
  for (size_t stream = 0; stream < lower_caps.size(); ++stream) {
    const int64_t extra_rows = std::min(remaining_rows, upper_caps[stream] - lower_caps[stream]);
    lower_caps[stream] += extra_rows;
    remaining_rows -= extra_rows;
  }
  return lower_caps;
}

}  // namespace torchlot
