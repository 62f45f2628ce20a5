// Operators that put the CUDA kernels behind CPU tensors, so that any test can run on them.
#include "torch_ext/backend.h"

#include <cuda_runtime.h>
#include <sys/mman.h>
#include <torch/library.h>

#include <optional>
#include <string>
#include <utility>

#include "csrc/kernels/cpu/kernels.h"
#include "csrc/kernels/cuda/kernels.h"

namespace torchlot {
namespace {

std::string failed_assertion;
bool is_replaying = false;
std::optional<GraphRngState> recorded;

// As in a replayed graph, every call gets the state that was made when the first was recorded.
GraphRngState* allocate_graph_rng_state(c10::Device, const Key& key) {
  if (is_replaying && !recorded) {
    recorded = {.key = key};
  }
  return recorded ? &*recorded : nullptr;
}

void use_cuda_kernels(bool use) {
  set_backend(c10::kCPU, {.kernels = use ? &cuda::kBackend : &cpu::kBackend,
                          .allocate_graph_rng_state = use ? allocate_graph_rng_state : nullptr});
}

// Meta tensors have no memory, and torch rejects reads of them. This gives them the address that a
// launch needs, at which any other read would crash.
struct UnreadableAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t /*bytes*/) override {
    static void* const page = mmap(nullptr, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return {page, c10::Device(c10::kMeta)};
  }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {}
};

void use_meta_as_gpu(bool use) {
  static UnreadableAllocator unreadable;
  static c10::Allocator* const default_allocator = c10::GetAllocator(c10::kMeta);
  c10::SetAllocator(c10::kMeta, use ? &unreadable : default_allocator);
  set_backend(c10::kMeta, {.kernels = use ? &cuda::kBackend : nullptr,
                           .is_capturing = [](c10::Device) { return is_replaying; }});
  shim::skips_kernels = use;
}

void replay(bool is_enabled) {
  is_replaying = is_enabled;
  recorded.reset();
}

int64_t take_launch_count() { return std::exchange(shim::launch_count, 0); }

std::string take_failed_assertion() { return std::exchange(failed_assertion, ""); }

}  // namespace

TORCH_LIBRARY(torchlot_shim, library) {
  library.def("use_cuda_kernels", use_cuda_kernels);
  library.def("use_meta_as_gpu", use_meta_as_gpu);
  library.def("replay", replay);
  library.def("take_launch_count", take_launch_count);
  library.def("take_failed_assertion", take_failed_assertion);
}

}  // namespace torchlot

void shim::fail_assertion(const char* condition) {
  if (torchlot::failed_assertion.empty()) {
    torchlot::failed_assertion = condition;
  }
}
