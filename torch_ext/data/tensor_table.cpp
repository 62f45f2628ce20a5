#include "torch_ext/data/tensor_table.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <unordered_map>
#include <utility>

#include "csrc/check.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

// Copying less than this takes less time than waking another thread.
constexpr int64_t kBytesPerThread = int64_t{1} << 17;

bool has_rows(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && !tensor.is_quantized() &&
         tensor.dim() > 0;
}

bool is_packed(const at::Tensor& tensor) {
  return tensor.is_cpu() && !tensor.requires_grad() && !tensor.is_conj() && !tensor.is_neg() &&
         tensor.numel() > 0 && tensor.select(0, 0).is_contiguous();
}

int64_t count_row_bytes(const at::Tensor& tensor) {
  return c10::multiply_integers(tensor.sizes().slice(1)) * tensor.element_size();
}

bool have_compatible_rows(const at::Tensor& first, const at::Tensor& second) {
  return first.dtype() == second.dtype() && first.device() == second.device() &&
         first.sizes().slice(1) == second.sizes().slice(1);
}

}  // namespace

void FieldRows::copy_range(char* destination, int64_t begin, int64_t end) const {
  for (int64_t i = begin; i < end; ++i) {
    std::memcpy(destination + (i * row_bytes), addresses[i], row_bytes);
  }
}

void FieldRows::copy_all(char* destination) const {
  at::parallel_for(0, std::ssize(addresses), ceil_div(kBytesPerThread, row_bytes),
                   [&](int64_t begin, int64_t end) { copy_range(destination, begin, end); });
}

TensorTable::Layout::Layout(const at::Tensor& tensor)
    : type(tensor.scalar_type()),
      device(tensor.device()),
      sizes(tensor.sizes()),
      strides(tensor.strides()) {}

bool TensorTable::Layout::matches(const at::Tensor& tensor) const {
  return tensor.scalar_type() == type && tensor.device() == device && tensor.sizes() == sizes &&
         tensor.strides() == strides;
}

TensorTable::Pointer TensorTable::from_tensors(std::vector<at::Tensor> fields) {
  if (fields.empty() || !std::ranges::all_of(fields, has_rows)) {
    return nullptr;
  }
  auto table = std::make_shared<TensorTable>();
  table->size_ = fields.front().size(0);
  for (const at::Tensor& field : fields) {
    table->size_ = std::min(table->size_, field.size(0));
    table->is_packed_.push_back(field.size(0) == 0 || is_packed(field));
    table->layouts_.emplace_back(field);
  }
  table->fields_ = std::move(fields);
  return table;
}

TensorTable::Pointer TensorTable::concatenate(std::vector<Pointer> parts) {
  if (parts.empty() || std::ranges::count(parts, nullptr) > 0) {
    return nullptr;
  }
  auto table = std::make_shared<TensorTable>();
  table->fields_ = parts.front()->fields_;
  table->is_packed_ = parts.front()->is_packed_;
  table->layouts_ = parts.front()->layouts_;
  for (const Pointer& part : parts) {
    if (!std::ranges::equal(part->fields_, table->fields_, have_compatible_rows)) {
      return nullptr;
    }
    for (size_t field = 0; field < part->is_packed_.size(); ++field) {
      table->is_packed_[field] = table->is_packed_[field] && part->is_packed_[field];
    }
    table->part_offsets_.push_back(table->size_);
    table->size_ += part->size_;
  }
  table->parts_ = std::move(parts);
  return table;
}

TensorTable::Pointer TensorTable::select_subset(Pointer parent, const at::Tensor& subset_indices) {
  Pointer table = subset_indices.dim() == 1 ? concatenate({std::move(parent)}) : nullptr;
  if (table) {
    table->subset_indices_ = subset_indices.to(at::kCPU, at::kLong).contiguous();
    table->size_ = subset_indices.numel();
  }
  return table;
}

std::vector<at::Tensor> TensorTable::gather(const at::Tensor& indices) const {
  const std::vector<RowLocation> locations = locate_rows(indices);
  std::vector<at::Tensor> batch(fields_.size());
  for (size_t field = 0; field < batch.size(); ++field) {
    batch[field] = is_packed_[field] ? copy_rows(locations, field) : select_rows(locations, field);
  }
  return batch;
}

std::optional<int64_t> TensorTable::get_packed_row_bytes() const {
  if (!std::ranges::all_of(is_packed_, std::identity{})) {
    return std::nullopt;
  }
  int64_t row_bytes = 0;
  for (const at::Tensor& field : fields_) {
    row_bytes += count_row_bytes(field);
  }
  return row_bytes;
}

std::vector<FieldRows> TensorTable::locate_fields(const at::Tensor& indices) const {
  TORCH_INTERNAL_ASSERT(std::ranges::all_of(is_packed_, std::identity{}));
  const std::vector<RowLocation> locations = locate_rows(indices);
  std::vector<FieldRows> fields;
  fields.reserve(fields_.size());
  for (size_t field = 0; field < fields_.size(); ++field) {
    fields.push_back(locate_field(locations, field));
  }
  return fields;
}

std::optional<TensorTable::Signature> TensorTable::get_signature() const {
  Signature signature;
  return append_signature(signature) ? std::optional(std::move(signature)) : std::nullopt;
}

bool TensorTable::append_signature(Signature& signature) const {
  const auto append_tensor = [&](const at::Tensor& tensor) {
    if (tensor.is_inference()) {
      return false;
    }
    signature.push_back(tensor._version());
    signature.push_back(std::bit_cast<int64_t>(tensor.const_data_ptr()));
    return true;
  };
  if (parts_.empty()) {
    for (size_t field = 0; field < fields_.size(); ++field) {
      signature.push_back(layouts_[field].matches(fields_[field]) ? 1 : 0);
    }
    return std::ranges::all_of(fields_, append_tensor);
  }
  return (!subset_indices_.defined() || append_tensor(subset_indices_)) &&
         std::ranges::all_of(
             parts_, [&](const Pointer& part) { return part->append_signature(signature); });
}

void TensorTable::validate_layout(size_t field) const {
  check_argument(layouts_[field].matches(fields_[field]),
                 "the dataset's tensor {} has changed its dtype, device, shape or strides while it "
                 "was being read: make a new loader or trainer after such a change",
                 field);
}

TensorTable::RowLocation TensorTable::locate_row(int64_t row) const {
  TORCH_CHECK_INDEX(row >= 0 && row < size_, "index ", row, " is out of range for a dataset of ",
                    size_, " examples: check the indices of each Subset");
  if (parts_.empty()) {
    return {.table = this, .row = row};
  }
  if (subset_indices_.defined()) {
    return parts_.front()->locate_row(subset_indices_.const_data_ptr<int64_t>()[row]);
  }
  const auto part = std::ranges::upper_bound(part_offsets_, row) - part_offsets_.begin() - 1;
  return parts_[part]->locate_row(row - part_offsets_[part]);
}

std::vector<TensorTable::RowLocation> TensorTable::locate_rows(const at::Tensor& indices) const {
  const at::Tensor contiguous_indices = indices.contiguous();
  std::vector<RowLocation> locations(indices.numel());
  std::ranges::transform(view_as_span<const int64_t>(contiguous_indices), locations.begin(),
                         [&](int64_t row) { return locate_row(row); });
  return locations;
}

FieldRows TensorTable::locate_field(std::span<const RowLocation> locations, size_t field) const {
  // With a stale layout, the copy would read other examples or exceed the tensor's bounds.
  validate_layout(field);
  FieldRows rows{.type = fields_[field].scalar_type(),
                 .shape = fields_[field].sizes().vec(),
                 .row_bytes = count_row_bytes(fields_[field])};
  rows.shape.front() = std::ssize(locations);
  rows.addresses.reserve(locations.size());
  const char* first_row = nullptr;
  int64_t stride_bytes = 0;
  for (size_t i = 0; i < locations.size(); ++i) {
    if (i == 0 || locations[i].table != locations[i - 1].table) {
      locations[i].table->validate_layout(field);
      const at::Tensor& source = locations[i].table->fields_[field];
      first_row = static_cast<const char*>(source.const_data_ptr());
      stride_bytes = source.stride(0) * source.element_size();
      rows.storages.push_back(source.storage());
    }
    rows.addresses.push_back(first_row + (locations[i].row * stride_bytes));
  }
  return rows;
}

at::Tensor TensorTable::copy_rows(std::span<const RowLocation> locations, size_t field) const {
  const FieldRows rows = locate_field(locations, field);
  at::Tensor batch = allocate_batch(locations.size(), field);
  rows.copy_all(static_cast<char*>(batch.data_ptr()));
  return batch;
}

// Supports any strides and device, and is differentiable.
at::Tensor TensorTable::select_rows(std::span<const RowLocation> locations, size_t field) const {
  struct Selection {
    const TensorTable* table;
    std::vector<int64_t> source_rows;
    std::vector<int64_t> target_rows;
  };
  std::vector<Selection> selections;
  std::unordered_map<const TensorTable*, size_t> selection_indices;
  for (int64_t i = 0; i < std::ssize(locations); ++i) {
    const auto [entry, is_new] = selection_indices.emplace(locations[i].table, selections.size());
    if (is_new) {
      selections.push_back({.table = locations[i].table});
    }
    Selection& selection = selections[entry->second];
    selection.source_rows.push_back(locations[i].row);
    selection.target_rows.push_back(i);
  }
  at::Tensor batch = allocate_batch(locations.size(), field);
  const at::TensorOptions index_options = batch.options().dtype(at::kLong);
  for (const auto& [table, source_rows, target_rows] : selections) {
    at::Tensor rows = table->fields_[field].index_select(0, at::tensor(source_rows, index_options));
    if (selections.size() == 1) {
      return rows;
    }
    batch.index_put_({at::tensor(target_rows, index_options)}, rows);
  }
  return batch;
}

at::Tensor TensorTable::allocate_batch(size_t row_count, size_t field) const {
  std::vector<int64_t> shape = fields_[field].sizes().vec();
  shape.front() = static_cast<int64_t>(row_count);
  return at::empty(shape, fields_[field].options());
}

}  // namespace torchlot
