#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace torchlot {

// The addresses of one field's rows in a batch. Copying them reads no tensor metadata, so it can
// run concurrently with Python.
struct FieldRows {
  void copy_range(char* destination, int64_t begin, int64_t end) const;
  // Uses torch's intra-op threads.
  void copy_all(char* destination) const;

  at::ScalarType type;
  std::vector<int64_t> shape;  // of the batch
  int64_t row_bytes;
  std::vector<const char*> addresses;
  std::vector<c10::Storage> storages;  // keep `addresses` valid
};

// A view of records stored in tensors, through any nesting of concatenations and subsets. It
// fetches a batch with one gather per field.
class TensorTable {
 public:
  using Pointer = std::shared_ptr<TensorTable>;
  using Signature = std::vector<int64_t>;

  // Each returns null for unsupported input, such as sparse tensors or parts whose fields differ.
  static Pointer from_tensors(std::vector<at::Tensor> fields);
  static Pointer concatenate(std::vector<Pointer> parts);
  static Pointer select_subset(Pointer parent, const at::Tensor& subset_indices);

  // Equivalent to stacking the records at `indices`, field by field.
  [[nodiscard]] std::vector<at::Tensor> gather(const at::Tensor& indices) const;

  // The size of one record, if the rows of every field are contiguous in host memory.
  [[nodiscard]] std::optional<int64_t> get_packed_row_bytes() const;
  // The sources of `gather(indices)`. Requires `get_packed_row_bytes()`.
  [[nodiscard]] std::vector<FieldRows> locate_fields(const at::Tensor& indices) const;
  // Changes when torch writes to one of the tensors, or when one changes its storage or layout. It
  // is empty if one is an inference tensor, which has no version counter.
  [[nodiscard]] std::optional<Signature> get_signature() const;

 private:
  struct RowLocation {
    const TensorTable* table;
    int64_t row;
  };

  // `x.data = y`, `x.t_()` and similar calls change a tensor's layout in place.
  struct Layout {
    explicit Layout(const at::Tensor& tensor);
    [[nodiscard]] bool matches(const at::Tensor& tensor) const;

    at::ScalarType type;
    at::Device device;
    at::DimVector sizes;
    at::DimVector strides;
  };

  void validate_layout(size_t field) const;
  [[nodiscard]] RowLocation locate_row(int64_t row) const;
  [[nodiscard]] bool append_signature(Signature& signature) const;
  [[nodiscard]] std::vector<RowLocation> locate_rows(const at::Tensor& indices) const;
  [[nodiscard]] FieldRows locate_field(std::span<const RowLocation> locations, size_t field) const;
  [[nodiscard]] at::Tensor copy_rows(std::span<const RowLocation> locations, size_t field) const;
  [[nodiscard]] at::Tensor select_rows(std::span<const RowLocation> locations, size_t field) const;
  [[nodiscard]] at::Tensor allocate_batch(size_t row_count, size_t field) const;

  int64_t size_ = 0;
  std::vector<at::Tensor> fields_;  // of the first part, if there are parts
  std::vector<bool> is_packed_;     // per field: rows can be copied with memcpy
  std::vector<Layout> layouts_;     // of `fields_` at construction
  std::vector<Pointer> parts_;
  std::vector<int64_t> part_offsets_;
  at::Tensor subset_indices_;  // defined for a subset
};

}  // namespace torchlot
