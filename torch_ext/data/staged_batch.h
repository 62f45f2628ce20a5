#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <future>
#include <vector>

#include "torch_ext/data/sampler_core.h"
#include "torch_ext/data/tensor_table.h"

namespace torchlot {

// The fields and masks of a step's microbatches in one host buffer, which one copy can upload.
class StagedBatch {
 public:
  // Requires `table->get_packed_row_bytes()`. It validates the indices on the calling thread. With
  // `in_background`, it returns while other threads copy the rows.
  StagedBatch(TensorTable::Pointer table, const std::vector<PaddedMicrobatch>& microbatches,
              bool pin_memory, bool in_background);
  // The background threads hold `this`.
  StagedBatch(const StagedBatch&) = delete;
  StagedBatch& operator=(const StagedBatch&) = delete;

  // Waits for the background threads, and transfers ownership of the buffer.
  [[nodiscard]] at::Tensor take_buffer();

  // Whether this is a background gather whose source tensors are unchanged since its construction.
  [[nodiscard]] bool is_current() const;

  // Returns each microbatch's fields followed by its mask, in the storage of `buffer`, which is a
  // copy of the host buffer on any device.
  [[nodiscard]] std::vector<std::vector<at::Tensor>> unpack_buffer(const at::Tensor& buffer) const;

 private:
  struct Region {
    FieldRows rows;
    int64_t byte_offset;
  };

  void start_threads();

  TensorTable::Pointer table_;
  std::optional<TensorTable::Signature> signature_;
  size_t microbatch_count_;
  std::vector<Region> regions_;
  int64_t byte_count_ = 0;
  at::Tensor buffer_;
  // Declared last, so that destruction joins the threads before it frees their memory.
  std::vector<std::future<void>> copies_;
};

}  // namespace torchlot
