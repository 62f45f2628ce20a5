#include "torch_ext/data/staged_batch.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <utility>

#include "csrc/check.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

// Library kernels choose vectorized code by the alignment of their inputs.
constexpr int64_t kRegionAlignment = 256;
constexpr int64_t kBytesPerBackgroundThread = int64_t{4} << 20;
// More would compete for cores with the threads that launch kernels.
constexpr int64_t kMaxBackgroundThreads = 4;

FieldRows describe_as_single_row(const at::Tensor& tensor) {
  const at::Tensor contiguous = tensor.contiguous();
  return {.type = contiguous.scalar_type(),
          .shape = contiguous.sizes().vec(),
          .row_bytes = static_cast<int64_t>(contiguous.nbytes()),
          .addresses = {static_cast<const char*>(contiguous.const_data_ptr())},
          .storages = {contiguous.storage()}};
}

}  // namespace

StagedBatch::StagedBatch(TensorTable::Pointer table,
                         const std::vector<PaddedMicrobatch>& microbatches, bool pin_memory,
                         bool in_background)
    : table_(std::move(table)),
      signature_(in_background ? table_->get_signature() : std::nullopt),
      microbatch_count_(microbatches.size()) {
  for (const auto& [indices, mask, streams] : microbatches) {
    std::vector<FieldRows> fields = table_->locate_fields(indices);
    fields.push_back(describe_as_single_row(mask));
    for (FieldRows& rows : fields) {
      const int64_t field_bytes = rows.row_bytes * std::ssize(rows.addresses);
      regions_.push_back({.rows = std::move(rows), .byte_offset = byte_count_});
      byte_count_ += ceil_div(field_bytes, kRegionAlignment) * kRegionAlignment;
    }
  }
  buffer_ = at::empty({byte_count_}, at::dtype(at::kByte).pinned_memory(pin_memory));
  if (in_background) {
    start_threads();
    return;
  }
  for (const auto& [rows, byte_offset] : regions_) {
    rows.copy_all(static_cast<char*>(buffer_.data_ptr()) + byte_offset);
  }
}

// These are not OpenMP threads, since a second team would spin on every core after its work.
void StagedBatch::start_threads() {
  const int64_t thread_count = std::min({ceil_div(byte_count_, kBytesPerBackgroundThread),
                                         kMaxBackgroundThreads, int64_t{at::get_num_threads()}});
  auto* destination = static_cast<char*>(buffer_.data_ptr());
  for (int64_t thread = 0; thread < thread_count; ++thread) {
    copies_.push_back(std::async(std::launch::async, [=, this] {
      for (const auto& [rows, byte_offset] : regions_) {
        const int64_t row_count = std::ssize(rows.addresses);
        rows.copy_range(destination + byte_offset, row_count * thread / thread_count,
                        row_count * (thread + 1) / thread_count);
      }
    }));
  }
}

at::Tensor StagedBatch::take_buffer() {
  copies_.clear();  // a future from std::async joins its thread on destruction
  return std::exchange(buffer_, {});
}

bool StagedBatch::is_current() const { return signature_ && signature_ == table_->get_signature(); }

std::vector<std::vector<at::Tensor>> StagedBatch::unpack_buffer(const at::Tensor& buffer) const {
  check_argument(buffer.storage_offset() == 0 && std::cmp_equal(buffer.nbytes(), byte_count_),
                 "buffer is not a copy of this batch's host buffer");
  std::vector<std::vector<at::Tensor>> microbatches(microbatch_count_);
  for (size_t index = 0; index < regions_.size(); ++index) {
    const auto& [rows, byte_offset] = regions_[index];
    // Views would share a version counter, so a write to one field would invalidate the others
    // for the backward pass.
    at::Tensor field = at::empty({0}, buffer.options().dtype(rows.type));
    field.set_(buffer.storage(), byte_offset / field.element_size(), rows.shape);
    microbatches[index * microbatch_count_ / regions_.size()].push_back(std::move(field));
  }
  return microbatches;
}

}  // namespace torchlot
