// Maps the elements of a tensor to examples. An element belongs to an example if no other example's
// loss depends on it, so that its gradient comes from that example only.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace torchlot::clipping {

// Index i along `dim` belongs to example (i / run_length) % example_count. This covers batch-first,
// time-major and flattened layouts.
struct ExampleAxis {
  int64_t dim;
  int64_t run_length;
  int64_t example_count;
  // For any other row order: each example's row indices, in shape [example_count, max_row_count]
  // and padded with -1. Such an axis is never propagated through rules.
  at::Tensor row_indices;
  // The indices of the rows whose gradient is zero, which the probe cannot assign to an example.
  at::Tensor unassigned_rows;

  // `example_indices` holds the example of each row, or -1 for none.
  static ExampleAxis from_example_indices(int64_t dim, const at::Tensor& example_indices,
                                          int64_t example_count);

  [[nodiscard]] int64_t period() const { return run_length * example_count; }

  // Returns shape [example_count, ...], where the remaining dimensions are those of `tensor`, with
  // `dim` restricted to one example's rows and zero-padded to the longest. Calls
  // `validate_unassigned_rows`.
  [[nodiscard]] at::Tensor split_by_example(const at::Tensor& tensor) const;

  // Throws InseparableError if an unassigned row is not finite. Multiplying it by zero gives NaN in
  // the gradient of an unknown example.
  void validate_unassigned_rows(const at::Tensor& tensor) const;

  // Returns the example of each of `row_count` rows, or -1 for none.
  [[nodiscard]] at::Tensor get_example_indices(int64_t row_count, at::Device device) const;

  // Returns `tensor` with the rows of all other examples set to zero.
  [[nodiscard]] at::Tensor mask_other_examples(int64_t example_index,
                                               const at::Tensor& tensor) const;
};

// A default-constructed mapping is unknown.
struct ExampleMapping {
  // Element e, in row-major order, belongs to example (e / stride) % example_count. Unlike an axis,
  // this is invariant under reshaping.
  std::optional<int64_t> stride;
  // Every element belongs to this example, as inside a loop over the batch.
  std::optional<int64_t> single_example;
  // Every example uses the entire tensor, and the operator's rule can separate their gradients.
  bool is_shared = false;
  // `stride` was inferred from index values, so the tensor may be a table whose ids match by
  // chance.
  bool is_from_indices = false;

  static ExampleMapping from_axis(const ExampleAxis& axis, at::IntArrayRef shape);

  [[nodiscard]] bool is_known() const { return stride || single_example; }
  [[nodiscard]] std::optional<ExampleAxis> find_axis(at::IntArrayRef shape,
                                                     int64_t example_count) const;

  // The mapping of a tensor that has two uses, with mappings `*this` and `other`.
  [[nodiscard]] ExampleMapping intersect(const ExampleMapping& other) const;
};

}  // namespace torchlot::clipping
