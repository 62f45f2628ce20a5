// Lets torch::data::make_data_loader take a torchlot sampler.
#pragma once

#include <torch/data/datasets/base.h>

#include <utility>

#include "torch_ext/data/samplers.h"

namespace torchlot {

template <typename Data>
struct Batch {
  Data data;
  at::Tensor mask;    // true for the sampled rows, which precede the padding
  at::Tensor stream;  // each row's stream index
};

template <typename Source>
class MaskedDataset
    : public torch::data::datasets::BatchDataset<MaskedDataset<Source>,
                                                 Batch<typename Source::BatchType>, PaddedIndices> {
 public:
  explicit MaskedDataset(Source source) : source_(std::move(source)) {}

  Batch<typename Source::BatchType> get_batch(PaddedIndices request) override {
    const size_t dataset_size = size().value_or(request.dataset_size);
    TORCH_CHECK_VALUE(dataset_size == request.dataset_size, "the dataset has ", dataset_size,
                      " examples, but the sampler was created for ", request.dataset_size,
                      ": pass the dataset's size to the sampler");
    return {source_.get_batch(request.indices), std::move(request.mask), std::move(request.stream)};
  }

  [[nodiscard]] std::optional<size_t> size() const override { return source_.size(); }

 private:
  Source source_;
};

// Wraps `source` so that each batch includes its mask. Apply transforms such as Stack to `source`
// first.
template <typename Source>
MaskedDataset<Source> masked(Source source) {
  return MaskedDataset<Source>(std::move(source));
}

}  // namespace torchlot
