#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "torch_ext/checks.h"
#include "torch_ext/ops/dispatch.h"
#include "torch_ext/ops/ops.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

std::vector<at::Tensor> clipped_sum_kernel(at::TensorList grads, double max_norm,
                                           const std::optional<at::Tensor>& mask) {
  check_example_grads(grads, mask);
  check_max_norm(max_norm);

  std::vector<at::Tensor> sums = compute_clipped_row_sums(
      grads, mask, {.max_norm = max_norm, .epsilon = get_max_epsilon(grads)});
  for (at::Tensor& sum : sums) {
    sum = sum.contiguous();
  }
  return sums;
}

std::vector<at::Tensor> clipped_sum_meta(at::TensorList grads, double max_norm,
                                         const std::optional<at::Tensor>& mask) {
  check_example_grads(grads, mask);
  check_max_norm(max_norm);

  std::vector<at::Tensor> sums;
  for (const at::Tensor& grad : grads) {
    sums.push_back(at::empty_symint(grad.sym_sizes().slice(1),
                                    grad.options().dtype(widen_type(grad.scalar_type()))));
  }
  return sums;
}

}  // namespace

std::vector<at::Tensor> clipped_sum(at::TensorList grads, double max_norm,
                                    const std::optional<at::Tensor>& mask) {
  static const auto op = find_operator<decltype(clipped_sum)>("torchlot::clipped_sum");
  return op.call(grads, max_norm, mask);
}

TORCH_LIBRARY_FRAGMENT(torchlot, library) {
  library.def("clipped_sum(Tensor[] grads, float max_norm, Tensor? mask=None) -> Tensor[]",
              {at::Tag::pt2_compliant_tag});
  library.impl("clipped_sum", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(clipped_sum_kernel));
  library.impl("clipped_sum", c10::DispatchKey::Meta, TORCH_FN(clipped_sum_meta));
  library.impl("clipped_sum", c10::DispatchKey::Autograd,
               torch::autograd::autogradNotImplementedFallback());
}

}  // namespace torchlot
