#include "torch_ext/clipping/sparse_rows.h"

#include <ATen/ATen.h>
#include <ATen/Dispatch.h>

#include <limits>

#include "csrc/kernels/cpu/lookups.h"
#include "torch_ext/backend.h"
#include "torch_ext/ops/ops.h"

namespace torchlot::clipping {
namespace {

at::Tensor merge_lookups_on_cpu(const at::Tensor& rows, const at::Tensor& values) {
  at::Tensor merged = at::empty(values.sizes(), values.options());
  AT_DISPATCH_FLOATING_TYPES(values.scalar_type(), "merge_lookups", [&] {
    cpu::merge_lookups<scalar_t>({.examples = values.size(0),
                                  .rows_per_example = values.size(1),
                                  .width = values.size(2),
                                  .rows = rows.const_data_ptr<int64_t>(),
                                  .values = values.const_data_ptr<scalar_t>()},
                                 merged.data_ptr<scalar_t>());
  });
  return merged;
}

// `starts` holds the index at which each row's run of equal keys starts. The result has a run's sum
// in its last row, and zeros in the others. The host need not know how many runs there are.
at::Tensor sum_runs(const at::Tensor& sorted_values, const at::Tensor& starts) {
  return segment_reduce(sorted_values, at::constant_pad_nd(starts, {0, 1}, starts.numel()));
}

}  // namespace

ExampleGrads coalesce_rows(const at::Tensor& rows, const at::Tensor& values,
                           at::IntArrayRef shape) {
  if (rows.size(1) <= 1) {
    return ExampleGrads::sparse_rows(rows, values, shape);
  }
  if (get_kernels(values.device()).gpu == nullptr) {
    return ExampleGrads::sparse_rows(
        rows, merge_lookups_on_cpu(rows.contiguous(), values.contiguous()), shape);
  }
  const auto [sorted, order] =
      rows.contiguous().sort(/*stable=*/true, /*dim=*/1, /*descending=*/false);
  const at::Tensor example_starts =
      at::arange(0, rows.numel(), rows.size(1), rows.options()).unsqueeze(1);
  const at::Tensor sums =
      sum_runs(values.flatten(0, 1).index_select(0, (order + example_starts).flatten()),
               at::searchsorted(sorted, sorted).add_(example_starts).flatten());
  return ExampleGrads::sparse_rows(sorted, sums.view(values.sizes()), shape);
}

void add_to_rows(const at::Tensor& matrix, const at::Tensor& rows, const at::Tensor& values) {
  if (get_kernels(matrix.device()).gpu == nullptr) {
    matrix.index_add_(0, rows, values);
    return;
  }
  // A radix sort's time is proportional to the width of its keys.
  const bool fits_int32 = matrix.size(0) < std::numeric_limits<int32_t>::max();
  const auto [sorted, order] =
      rows.to(fits_int32 ? at::kInt : at::kLong).sort(/*stable=*/true, 0, /*descending=*/false);
  const at::Tensor sorted_values = values.index_select(0, order);
  if (matrix.size(0) <= rows.numel()) {
    const at::Tensor all_rows = at::arange(matrix.size(0) + 1, sorted.options());
    matrix.add_(segment_reduce(sorted_values, at::searchsorted(sorted, all_rows)));
  } else {
    // Its atomic additions commute, since all but one of a row's addends are zero.
    matrix.index_add_(0, sorted, sum_runs(sorted_values, at::searchsorted(sorted, sorted)));
  }
}

}  // namespace torchlot::clipping
