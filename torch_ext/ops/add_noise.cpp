// The noise operator, and its protection from graph optimizations.
//
// Graph compilers functionalize an in-place write, and may then deduplicate, constant-fold or
// reorder the call. So during tracing, noise is a call to `_noised` followed by a copy, and
// torchlot.ops.tracing declares that `_noised` has an ordered effect. The same module registers its
// fake implementation, so it cannot be compiled without that declaration.
#include <torch/library.h>

#include "torch_ext/noise.h"
#include "torch_ext/ops/dispatch.h"
#include "torch_ext/ops/ops.h"

namespace torchlot {
namespace {

void add_noise_kernel(const at::Tensor& tensor, double stddev, double scale) {
  GaussianNoise().add_(tensor, stddev, scale);
}

}  // namespace

void add_noise_(const at::Tensor& tensor, double stddev, double scale) {
  static const auto op = find_operator<decltype(add_noise_)>("torchlot::add_noise_");
  op.call(tensor, stddev, scale);
}

TORCH_LIBRARY_FRAGMENT(torchlot, library) {
  // Inductor's CUDA graphs must not reference untracked memory, such as a GraphRngState.
  const std::vector tags{at::Tag::nondeterministic_seeded, at::Tag::cudagraph_unsafe,
                         at::Tag::pt2_compliant_tag};
  // It takes one tensor, since TorchScript misses writes to a list's elements and eliminates the
  // call.
  library.def("add_noise_(Tensor(a!) tensor, float std, float scale=1.) -> ()", tags);
  library.impl("add_noise_", c10::DispatchKey::CompositeImplicitAutograd,
               TORCH_FN(add_noise_kernel));

  library.set_python_module("torchlot.ops.tracing");
  // TorchScript treats an operator with conservative aliasing as having side effects.
  library.def(
      torch::schema("_noised(Tensor[] tensors, float std, float scale, int? handle) -> Tensor[]",
                    c10::AliasAnalysisKind::CONSERVATIVE),
      tags);
  library.impl("_noised", c10::DispatchKey::CPU, TORCH_FN(GaussianNoise::add_to_copies));
  library.impl("_noised", c10::DispatchKey::CUDA, TORCH_FN(GaussianNoise::add_to_copies));
}

}  // namespace torchlot
