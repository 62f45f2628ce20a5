#include "torch_ext/backend.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <fmt/ostream.h>
#include <sys/mman.h>

#include <array>
#include <memory>
#include <utility>

#include "csrc/check.h"
#include "csrc/kernels/cpu/kernels.h"

namespace torchlot {
namespace {

DeviceBackend& get_backend(c10::DeviceType type) {
  // The CPU is device type 0.
  static std::array<DeviceBackend, c10::COMPILE_TIME_MAX_DEVICE_TYPES> backends{
      {{.kernels = &cpu::kBackend}}};
  return backends[std::to_underlying(type)];
}

}  // namespace

void set_backend(c10::DeviceType type, const DeviceBackend& backend) {
  get_backend(type) = backend;
}

void check_supported_tensor(const at::Tensor& tensor, std::string_view name) {
  check_argument(tensor.layout() == at::kStrided && !tensor.is_nested(),
                 "{} is sparse or nested: use a dense tensor", name);
  check_argument(
      tensor.is_meta() || get_backend(tensor.device().type()).kernels != nullptr,
      "{} is on {}, for which this build of torchlot has no kernels: move it to the CPU{}", name,
      fmt::streamed(tensor.device()),
      tensor.is_cuda()
          ? ", or put nvcc on the PATH and rebuild from torchlot's source directory: pip "
            "install --force-reinstall --no-deps --no-cache-dir ."
          : "");
}

void check_same_device(const at::Tensor& tensor, std::string_view name, const at::Tensor& other,
                       std::string_view other_name) {
  check_argument(tensor.device() == other.device(),
                 "{} is on {} and {} is on {}: move them to the same device", name,
                 fmt::streamed(tensor.device()), other_name, fmt::streamed(other.device()));
}

const Backend& get_kernels(c10::Device device) {
  const Backend* kernels = get_backend(device.type()).kernels;
  check_argument(kernels != nullptr, "this build of torchlot has no kernels for {}",
                 fmt::streamed(device));
  return *kernels;
}

bool is_capturing(c10::Device device) {
  const auto query = get_backend(device.type()).is_capturing;
  return query != nullptr && query(device);
}

void* DeviceWorkspace::get_stream() const {
  const auto get_current_stream = get_backend(device_.type()).get_current_stream;
  return get_current_stream != nullptr ? get_current_stream(device_) : nullptr;
}

GraphRngState* DeviceWorkspace::allocate_graph_rng_state(const Key& key) {
  const auto allocate = get_backend(device_.type()).allocate_graph_rng_state;
  return allocate != nullptr ? allocate(device_, key) : nullptr;
}

void* DeviceWorkspace::allocate_bytes(int64_t bytes) {
  return scratch_
      .emplace_back(allocate_uninitialized({bytes}, at::TensorOptions(at::kByte).device(device_)))
      .data_ptr();
}

at::Tensor allocate_uninitialized(at::IntArrayRef sizes, const at::TensorOptions& options) {
  // The dispatcher would double the cost of a small allocation.
  at::Tensor tensor = options.device().is_cpu() ? at::Tensor(at::detail::empty_cpu(sizes, options))
                                                : at::empty(sizes, options);
  // Faulting in new memory in 4 KiB pages costs several times more than filling it.
  constexpr size_t kHugePage = size_t{2} << 20;
  void* start = tensor.data_ptr();
  size_t bytes = tensor.nbytes();
  if (tensor.is_cpu() && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
  return tensor;
}

}  // namespace torchlot
