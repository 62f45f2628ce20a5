#include "torch_ext/data/sampler_state.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <span>
#include <string_view>

#include "csrc/check.h"

namespace torchlot {
namespace {

constexpr size_t kMaxPrintedValues = 6;

template <typename Value>
std::string format_list(const std::vector<Value>& values) {
  const auto printed = std::span(values).first(std::min(values.size(), kMaxPrintedValues));
  return fmt::format("[{}{}]", fmt::join(printed, ", "),
                     printed.size() < values.size() ? ", ..." : "");
}

template <typename Value>
void validate_stream_values(std::string_view field, const std::vector<Value>& saved,
                            const std::vector<Value>& current, const Mixture& mixture) {
  if (saved == current) {
    return;
  }
  std::string detail;
  if (saved.size() == current.size()) {
    const size_t stream = std::ranges::mismatch(saved, current).in1 - saved.begin();
    detail = fmt::format("{} had {} {}", mixture.describe_stream(stream), field, saved[stream]);
  } else if (saved.size() < current.size()) {
    detail = fmt::format("it lacks {}", mixture.describe_stream(saved.size()));
  } else {
    detail = fmt::format("this sampler lacks its stream {}", current.size());
  }
  C10_THROW_ERROR(ValueError,
                  fmt::format("state is for streams of {}s {}, and this sampler's are {} ({}): "
                              "resume with the same streams, in the same order",
                              field, format_list(saved), format_list(current), detail));
}

// Quotes each name. An unnamed stream takes its name from `fallback`, so it matches any name.
std::vector<std::string> format_names(const StreamNames& names, const StreamNames& fallback) {
  std::vector<std::string> formatted;
  formatted.reserve(names.size());
  for (size_t stream = 0; stream < names.size(); ++stream) {
    std::string name = names[stream].value_or("");
    if (name.empty() && stream < fallback.size()) {
      name = fallback[stream].value_or("");
    }
    formatted.push_back(name.empty() ? "None" : fmt::format("'{}'", name));
  }
  return formatted;
}

template <typename Value>
void validate_setting(std::string_view name, const Value& saved, const Value& current) {
  check_argument(saved == current,
                 "state is for {0}={1}, and this sampler has {0}={2}, so it would repeat some "
                 "examples and skip others: resume with the same setting, or start a new order by "
                 "not loading the state",
                 name, saved, current);
}

std::string format_block_size(const StratifiedSettings& settings) {
  return settings.shuffle_block_size ? fmt::to_string(*settings.shuffle_block_size) : "None";
}

}  // namespace

void validate_compatible_states(const SamplerState& saved, const SamplerState& current,
                                const Mixture& mixture) {
  check_argument(saved.order.has_value() == current.order.has_value(),
                 "state is not from a {}: resume with the same type of sampler",
                 current.order ? "StratifiedSampler" : "PoissonSampler");
  validate_stream_values("size", saved.sizes, current.sizes, mixture);
  // Names distinguish streams of equal size.
  if (!saved.names.empty()) {
    validate_stream_values("name", format_names(saved.names, current.names),
                           format_names(current.names, saved.names), mixture);
  }
  if (saved.order && current.order) {
    validate_stream_values("share", saved.shares, current.shares, mixture);
    validate_setting("batch_size", saved.order->batch_size, current.order->batch_size);
    validate_setting("method", saved.order->method, current.order->method);
    validate_setting("shuffle_block_size", format_block_size(*saved.order),
                     format_block_size(*current.order));
    validate_setting("seed", saved.order->seed, current.order->seed);
  }
}

}  // namespace torchlot
