#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <algorithm>

#include "torch_ext/backend.h"
#include "torch_ext/checks.h"
#include "torch_ext/ops/dispatch.h"
#include "torch_ext/ops/ops.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

at::ScalarType get_norm_type(at::TensorList grads) {
  const bool any_double = std::ranges::any_of(
      grads, [](const at::Tensor& grad) { return grad.scalar_type() == at::kDouble; });
  return any_double ? at::kDouble : at::kFloat;
}

at::Tensor example_norms_kernel(at::TensorList grads, const std::optional<at::Tensor>& mask) {
  check_example_grads(grads, mask);
  const at::Tensor norms = compute_row_norms(grads, mask);
  if (!norms.is_cpu() || get_norm_type(grads) == at::kDouble) {
    return norms.to(get_norm_type(grads));
  }
  // The overhead of Tensor::to exceeds the time to compute a small batch's norms.
  at::Tensor narrowed = allocate_uninitialized(norms.sizes(), at::kFloat);
  std::ranges::copy(view_as_span<const double>(norms), narrowed.data_ptr<float>());
  return narrowed;
}

at::Tensor example_norms_meta(at::TensorList grads, const std::optional<at::Tensor>& mask) {
  check_example_grads(grads, mask);
  return at::empty_symint({grads[0].sym_size(0)}, grads[0].options().dtype(get_norm_type(grads)));
}

}  // namespace

at::Tensor example_norms(at::TensorList grads, const std::optional<at::Tensor>& mask) {
  static const auto op = find_operator<decltype(example_norms)>("torchlot::example_norms");
  return op.call(grads, mask);
}

TORCH_LIBRARY_FRAGMENT(torchlot, library) {
  library.def("example_norms(Tensor[] grads, Tensor? mask=None) -> Tensor",
              {at::Tag::pt2_compliant_tag});
  library.impl("example_norms", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(example_norms_kernel));
  library.impl("example_norms", c10::DispatchKey::Meta, TORCH_FN(example_norms_meta));
  library.impl("example_norms", c10::DispatchKey::Autograd,
               torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchlot
