#include <ATen/ops/empty.h>
#include <fmt/ostream.h>
#include <torch/library.h>

#include "csrc/check.h"
#include "csrc/sampling/padding.h"
#include "torch_ext/backend.h"
#include "torch_ext/ops/dispatch.h"
#include "torch_ext/ops/ops.h"

namespace torchlot {
namespace {

using PaddedAndMask = std::tuple<at::Tensor, at::Tensor>;

void check_arguments(const at::Tensor& indices, int64_t multiple) {
  const at::ScalarType type = indices.scalar_type();
  check_supported_tensor(indices, "indices");
  check_argument(indices.dim() == 1 && (type == at::kLong || type == at::kInt),
                 "indices has type {} and shape {}: use a vector of int64 or int32",
                 c10::toString(type), fmt::streamed(indices.sym_sizes()));
  check_argument(multiple >= 1 && multiple <= kMaxPaddingMultiple,
                 "multiple is {}: use an integer from 1 to {}", multiple, kMaxPaddingMultiple);
}

PaddedAndMask allocate_results(const at::Tensor& indices, const c10::SymInt& length) {
  return {at::empty_symint({length}, indices.options()),
          at::empty_symint({length}, indices.options().dtype(at::kBool))};
}

PaddedAndMask pad_to_multiple_kernel(const at::Tensor& indices, int64_t multiple) {
  check_arguments(indices, multiple);
  const at::Tensor contiguous_indices = indices.contiguous();
  const auto [padded, mask] =
      allocate_results(contiguous_indices, get_padded_length(contiguous_indices.numel(), multiple));
  run_kernel(contiguous_indices.device(), &Backend::pad_indices,
             PaddingArgs{.is_int64 = contiguous_indices.scalar_type() == at::kLong,
                         .indices = contiguous_indices.const_data_ptr(),
                         .length = contiguous_indices.numel(),
                         .padded = padded.data_ptr(),
                         .mask = mask.data_ptr<bool>(),
                         .padded_length = padded.numel()});
  return {padded, mask};
}

PaddedAndMask pad_to_multiple_meta(const at::Tensor& indices, int64_t multiple) {
  check_arguments(indices, multiple);
  // get_padded_length, with no branch on a symbolic size.
  return allocate_results(indices,
                          ((indices.sym_size(0) + (multiple - 1)) / multiple).max(1) * multiple);
}

}  // namespace

PaddedAndMask pad_to_multiple(const at::Tensor& indices, int64_t multiple) {
  static const auto op = find_operator<decltype(pad_to_multiple)>("torchlot::pad_to_multiple");
  return op.call(indices, multiple);
}

TORCH_LIBRARY_FRAGMENT(torchlot, library) {
  library.def("pad_to_multiple(Tensor indices, int multiple=32) -> (Tensor padded, Tensor mask)",
              {at::Tag::pt2_compliant_tag});
  library.impl("pad_to_multiple", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(pad_to_multiple_kernel));
  library.impl("pad_to_multiple", c10::DispatchKey::Meta, TORCH_FN(pad_to_multiple_meta));
}

}  // namespace torchlot
