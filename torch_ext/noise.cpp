#include "torch_ext/noise.h"

#include <ATen/Dispatch.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/TracerMode.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <mutex>
#include <unordered_map>

#include "csrc/check.h"
#include "csrc/kernels/noise_math.h"
#include "torch_ext/backend.h"
#include "torch_ext/ops/dispatch.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

using SeededKeys = std::unordered_map<int64_t, NoiseKeySequence>;

struct Registry {
  std::mutex mutex;
  SeededKeys keys;
};

// Never destroyed, since a generator may outlive this library's statics.
Registry& get_registry() {
  static auto* const instance = new Registry;
  return *instance;
}

template <typename Action>
auto access_seeded_keys(const Action& action) {
  const std::scoped_lock lock(get_registry().mutex);
  return action(get_registry().keys);
}

Key generate_key(std::optional<int64_t> handle) {
  if (!handle) {
    return key_from_entropy();
  }
  return access_seeded_keys([&](SeededKeys& keys) {
    const auto entry = keys.find(*handle);
    check_argument(
        entry != keys.end(),
        "this noise belongs to a seeded GaussianNoise that was destroyed, or is in another "
        "process. A graph never holds a seed: trace or export with an unseeded generator");
    return entry->second.generate_key();
  });
}

// Overlapping tensors would cause a data race between threads.
void validate_disjoint(std::vector<at::Tensor> dense_tensors) {
  std::erase_if(dense_tensors, [](const at::Tensor& tensor) { return tensor.numel() == 0; });
  const auto get_address = [](const at::Tensor& tensor) {
    return static_cast<const char*>(tensor.const_data_ptr());
  };
  std::ranges::sort(dense_tensors, {}, get_address);
  for (size_t i = 1; i < dense_tensors.size(); ++i) {
    check_argument(get_address(dense_tensors[i - 1]) + dense_tensors[i - 1].nbytes() <=
                       get_address(dense_tensors[i]),
                   "two of the tensors share memory: pass each once");
  }
}

// The noisy sum is computed in float or double, and stored after scaling in the tensor's dtype.
void validate_range(at::ScalarType dtype, const std::string& name, double stddev, double scale) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "validate_range", [&] {
    const double max_noise = kMaxNoiseMagnitude * stddev;
    check_argument(
        std::max(max_noise, std::abs(scale)) <= std::numeric_limits<Widened<scalar_t>>::max() &&
            max_noise * std::abs(scale) <=
                static_cast<double>(std::numeric_limits<scalar_t>::max()),
        "noise with std={} and scale={} can overflow {}, which has type {}: use a smaller std or "
        "scale, or a wider dtype",
        stddev, scale, name, c10::toString(dtype));
  });
}

void validate_arguments(at::TensorList tensors, double stddev, double scale) {
  check_argument(stddev == 0 || (stddev >= kMinNoiseStddev && stddev <= kMaxNoiseStddev),
                 "std is {}: use 0, or a number from {} to {}", stddev, kMinNoiseStddev,
                 kMaxNoiseStddev);
  check_argument(std::isfinite(scale), "scale is {}: use a finite number", scale);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const std::string name = fmt::format("tensors[{}]", i);
    check_floating_point(tensors[i], name);
    validate_range(tensors[i].scalar_type(), name, stddev, scale);
    check_same_device(tensors[i], name, tensors[0], "tensors[0]");
    check_argument(at::has_internal_overlap(tensors[i]) != at::MemOverlap::Yes,
                   "{} has elements that share memory, and would share noise: clone it", name);
  }
}

void add_in_place(at::TensorList tensors, double stddev, double scale,
                  std::optional<int64_t> handle) {
  const c10::NoGradGuard no_grad;
  std::vector<at::Tensor> dense_tensors;
  std::vector<NoiseTarget> targets;
  for (const at::Tensor& tensor : tensors) {
    dense_tensors.push_back(
        materialize_tensor(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous()));
    targets.push_back({.data = get_float_pointer(dense_tensors.back()), .count = tensor.numel()});
  }
  validate_disjoint(dense_tensors);

  run_kernel(
      tensors.empty() ? at::Device(at::kCPU) : tensors[0].device(), &Backend::add_noise,
      NoiseArgs{.key = generate_key(handle), .targets = targets, .stddev = stddev, .scale = scale});

  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!dense_tensors[i].is_same(tensors[i])) {
      tensors[i].copy_(dense_tensors[i]);
    } else if (!tensors[i].is_inference()) {
      tensors[i].unsafeGetTensorImpl()->bump_version();
    }
  }
}

void add_through_dispatcher(at::TensorList tensors, double stddev, double scale,
                            std::optional<int64_t> handle) {
  static const auto op = find_operator<decltype(GaussianNoise::add_to_copies)>("torchlot::_noised");
  std::vector<at::Tensor> targets;
  for (const at::Tensor& tensor : tensors) {
    targets.push_back(tensor.detach());
  }
  const std::vector<at::Tensor> results = op.call(targets, stddev, scale, handle);
  for (size_t i = 0; i < targets.size(); ++i) {
    targets[i].copy_(results[i]);
  }
}

}  // namespace

GaussianNoise::GaussianNoise(std::optional<Key> seed) {
  if (seed) {
    const Key random_words = key_from_entropy();
    const auto handle = static_cast<int64_t>((uint64_t{random_words[0]} << 30) ^ random_words[1]);
    access_seeded_keys([&](SeededKeys& keys) { keys.emplace(handle, seed); });
    handle_ = handle;
  }
}

GaussianNoise::~GaussianNoise() {
  if (handle_) {
    access_seeded_keys([&](SeededKeys& keys) { keys.erase(*handle_); });
  }
}

void GaussianNoise::add_(at::TensorList tensors, double stddev, double scale) {
  validate_arguments(tensors, stddev, scale);
  // A tracer would not see a write to raw memory, and its graph would have no noise.
  const bool may_be_traced =
      at::tracer::impl::is_dispatch_enabled() || at::areAnyTensorSubclassLike(tensors);
  if (may_be_traced && !tensors.empty()) {
    add_through_dispatcher(tensors, stddev, scale, handle_);
  } else {
    add_in_place(tensors, stddev, scale, handle_);
  }
}

void GaussianNoise::skip_to(uint64_t call_count) {
  if (handle_) {
    access_seeded_keys([&](SeededKeys& keys) { keys.at(*handle_).skip_to(call_count); });
  }
}

NoiseKeySequence GaussianNoise::get_key_sequence() const {
  return handle_ ? access_seeded_keys([&](SeededKeys& keys) { return keys.at(*handle_); })
                 : NoiseKeySequence({});
}

std::vector<at::Tensor> GaussianNoise::add_to_copies(at::TensorList tensors, double stddev,
                                                     double scale, std::optional<int64_t> handle) {
  std::vector<at::Tensor> copies;
  for (const at::Tensor& tensor : tensors) {
    copies.push_back(tensor.clone());
  }
  validate_arguments(copies, stddev, scale);
  add_in_place(copies, stddev, scale, handle);
  return copies;
}

}  // namespace torchlot
