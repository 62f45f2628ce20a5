#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "csrc/random/keys.h"

namespace torchlot {

// Adds Gaussian noise from ChaCha. No two calls, tensors or elements share a sample.
//
// It cannot be copied, since a copy of a seeded generator would repeat its noise.
class GaussianNoise {
 public:
  explicit GaussianNoise(std::optional<Key> seed = {});
  ~GaussianNoise();
  GaussianNoise(const GaussianNoise&) = delete;
  GaussianNoise& operator=(const GaussianNoise&) = delete;

  // x = (x + stddev * z) * scale, in place. Before scaling, the sum is rounded to a multiple of the
  // power of two in (stddev / 32, stddev / 16], so that its low bits do not reveal x.
  void add_(at::TensorList tensors, double stddev, double scale = 1);

  // Advances a seeded generator to its state after `call_count` calls of `add_`. It never rewinds.
  void skip_to(uint64_t call_count);

  // Identifies a seeded generator to the noise operator, so that traced graphs hold no key. It is
  // random, so that a graph from another process matches no generator in this one.
  [[nodiscard]] std::optional<int64_t> handle() const { return handle_; }

  // A copy of the key sequence, for serialization. It is stateless for an unseeded generator.
  [[nodiscard]] NoiseKeySequence get_key_sequence() const;

  // The kernel of `_noised`: copies of `tensors`, with noise from the generator that has `handle`,
  // or from an unseeded one.
  static std::vector<at::Tensor> add_to_copies(at::TensorList tensors, double stddev, double scale,
                                               std::optional<int64_t> handle);

 private:
  std::optional<int64_t> handle_;
};

}  // namespace torchlot
