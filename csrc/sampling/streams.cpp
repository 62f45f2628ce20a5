#include "csrc/sampling/streams.h"

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "csrc/check.h"

namespace torchlot {

Mixture::Mixture(std::vector<Stream> streams) : streams_(std::move(streams)) {
  check_argument(!streams_.empty(),
                 "streams is empty: pass a dataset's size, or a list of Streams");
  std::unordered_set<std::string> names;
  for (size_t stream = 0; stream < stream_count(); ++stream) {
    const auto& name = streams_[stream].name;
    check_argument(!name || names.insert(*name).second,
                   "{} is named twice: give each stream a unique name", describe_stream(stream));
    weights_.push_back(compute_weight(stream));
    total_weight_ += weights_.back();
    check_argument(size(stream) <= kMaxExamples - offsets_.back(),
                   "{} has size {}, so the total exceeds the limit of 2^62 examples: "
                   "use fewer or smaller streams",
                   describe_stream(stream), size(stream));
    offsets_.push_back(offsets_.back() + size(stream));
  }
  check_argument(total_weight_ > 0 && std::isfinite(total_weight_),
                 "the streams' weights sum to {}: use weights with a positive, finite sum",
                 total_weight_);
  epoch_size_ = streams_.front().proportion ? static_cast<double>(total_size()) : total_weight_;
}

std::string Mixture::describe_stream(size_t stream) const {
  if (const auto& name = streams_[stream].name) {
    return fmt::format("stream '{}'", *name);
  }
  return stream_count() == 1 ? "the dataset" : fmt::format("stream {}", stream);
}

void Mixture::find_streams(std::span<const int64_t> indices, std::span<int64_t> streams) const {
  std::ranges::transform(indices, streams.begin(), [&](int64_t index) {
    return std::ranges::upper_bound(offsets_, index) - offsets_.begin() - 1;
  });
}

double Mixture::compute_weight(size_t stream) const {
  const auto& [size, proportion, repeat, choose, name] = streams_[stream];
  const std::string label = describe_stream(stream);
  check_argument(
      int{proportion.has_value()} + int{repeat.has_value()} + int{choose.has_value()} < 2,
      "{} sets more than one of proportion, repeat and choose: keep one", label);
  check_argument(proportion.has_value() == streams_.front().proportion.has_value(),
                 "only one of {} and {} has a proportion: give one to all streams or to none",
                 describe_stream(0), label);

  const double value =
      proportion.value_or(choose ? static_cast<double>(*choose) : repeat.value_or(1));
  const char* count_option = choose ? "choose" : "repeat";
  check_argument(value >= 0 && std::isfinite(value),
                 "{} has {}={}: use a finite, non-negative number", label,
                 proportion ? "proportion" : count_option, value);
  check_argument(size > 0 || (size == 0 && value == 0),
                 "{} has size {} and a nonzero weight: set size to its number of examples, or "
                 "exclude it with {}=0",
                 label, size, proportion ? "proportion" : count_option);
  const double weight = proportion || choose ? value : value * static_cast<double>(size);
  check_argument(proportion || weight <= kMaxExamples,
                 "{} has {:g} examples per epoch, above the limit of 2^62: lower its {}", label,
                 weight, choose || repeat ? count_option : "size");
  return weight;
}

}  // namespace torchlot
