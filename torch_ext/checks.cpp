#include "torch_ext/checks.h"

#include <fmt/ostream.h>

#include "csrc/check.h"
#include "csrc/kernels/clip_math.h"
#include "torch_ext/backend.h"
#include "torch_ext/rows.h"

namespace torchlot {
namespace {

// Sizes may be symbolic. If the tracer cannot decide, it inserts a run-time assertion.
bool has_row_count(const at::Tensor& tensor, const c10::SymInt& row_count) {
  return tensor.sym_size(0).sym_eq(row_count).expect_true(__FILE__, __LINE__);
}

}  // namespace

void check_max_norm(double max_norm) {
  check_argument(max_norm >= kMinClipNorm, "max_norm is {}: use a positive number, at least {}",
                 max_norm, kMinClipNorm);
}

void check_mask(const std::optional<at::Tensor>& mask, const c10::SymInt& example_count) {
  if (mask) {
    check_argument(
        mask->scalar_type() == at::kBool && mask->dim() == 1 && has_row_count(*mask, example_count),
        "mask has type {} and shape {}: use a bool tensor with one entry for each of "
        "the {} examples",
        c10::toString(mask->scalar_type()), fmt::streamed(mask->sym_sizes()),
        fmt::streamed(example_count));
  }
}

void check_example_grads(at::TensorList grads, const std::optional<at::Tensor>& mask) {
  check_argument(!grads.empty(), "grads is empty: pass at least one tensor of shape [B, ...]");
  for (size_t i = 0; i < grads.size(); ++i) {
    const std::string name = fmt::format("grads[{}]", i);
    check_floating_point(grads[i], name);
    check_same_device(grads[i], name, grads[0], "grads[0]");
    check_argument(grads[i].dim() > 0, "grads[{}] is a scalar: use a tensor of shape [B, ...]", i);
    check_argument(has_row_count(grads[i], grads[0].sym_size(0)),
                   "grads[{}] has {} rows and grads[0] has {}: each must have one row per example",
                   i, fmt::streamed(grads[i].sym_size(0)), fmt::streamed(grads[0].sym_size(0)));
  }
  check_mask(mask, grads[0].sym_size(0));
  if (mask) {
    check_same_device(*mask, "mask", grads[0], "grads[0]");
  }
}

}  // namespace torchlot
