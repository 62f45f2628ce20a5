// Data sources and their mixture weights.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace torchlot {

// At most one of `proportion`, `repeat` and `choose` is set.
struct Stream {
  int64_t size = 0;
  std::optional<double> proportion;
  std::optional<double> repeat;
  std::optional<int64_t> choose;
  std::optional<std::string> name;
};

// Concatenated streams. The constructor throws c10::ValueError if one is invalid.
class Mixture {
 public:
  static constexpr int64_t kMaxExamples = int64_t{1} << 62;

  explicit Mixture(std::vector<Stream> streams);

  [[nodiscard]] size_t stream_count() const { return streams_.size(); }
  [[nodiscard]] int64_t size(size_t stream) const { return streams_[stream].size; }
  [[nodiscard]] int64_t offset(size_t stream) const { return offsets_[stream]; }
  [[nodiscard]] int64_t total_size() const { return offsets_.back(); }
  [[nodiscard]] const std::vector<Stream>& streams() const { return streams_; }
  [[nodiscard]] double weight(size_t stream) const { return weights_[stream]; }
  [[nodiscard]] double total_weight() const { return total_weight_; }
  [[nodiscard]] double share(size_t stream) const { return weights_[stream] / total_weight_; }
  [[nodiscard]] double epoch_size() const { return epoch_size_; }

  // The label of a stream in error messages.
  [[nodiscard]] std::string describe_stream(size_t stream) const;

  // Writes the stream index of each example index.
  void find_streams(std::span<const int64_t> indices, std::span<int64_t> streams) const;

 private:
  // Also validates the stream.
  [[nodiscard]] double compute_weight(size_t stream) const;

  std::vector<Stream> streams_;
  std::vector<int64_t> offsets_{0};
  std::vector<double> weights_;
  double total_weight_ = 0;
  double epoch_size_ = 0;
};

}  // namespace torchlot
