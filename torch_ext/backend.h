// Dispatches tensors to the kernels of their device.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceGuard.h>

#include <string_view>
#include <vector>

#include "csrc/kernels/backend.h"

namespace torchlot {

struct DeviceBackend {
  const Backend* kernels = nullptr;
  // See Workspace. Any may be null.
  void* (*get_current_stream)(c10::Device) = nullptr;
  GraphRngState* (*allocate_graph_rng_state)(c10::Device, const Key&) = nullptr;
  bool (*is_capturing)(c10::Device) = nullptr;
};

void set_backend(c10::DeviceType type, const DeviceBackend& backend);

// Throws unless `tensor` is dense and on a device that has kernels. Messages refer to it as `name`.
void check_supported_tensor(const at::Tensor& tensor, std::string_view name);
void check_same_device(const at::Tensor& tensor, std::string_view name, const at::Tensor& other,
                       std::string_view other_name);

const Backend& get_kernels(c10::Device device);

// Whether the device's current stream is capturing a CUDA graph, which does not record host code.
bool is_capturing(c10::Device device);

// Makes `device` current, and allocates scratch memory from torch's allocator.
class DeviceWorkspace final : public Workspace {
 public:
  explicit DeviceWorkspace(c10::Device device) : device_(device), guard_(device) {}

  [[nodiscard]] void* get_stream() const override;
  GraphRngState* allocate_graph_rng_state(const Key& key) override;

 private:
  void* allocate_bytes(int64_t bytes) override;

  c10::Device device_;
  c10::DeviceGuard guard_;
  std::vector<at::Tensor> scratch_;
};

// Calls `kernel` of the backend for `device`.
template <typename Kernel, typename... Arguments>
void run_kernel(c10::Device device, Kernel Backend::* kernel, const Arguments&... arguments) {
  DeviceWorkspace workspace(device);
  (get_kernels(device).*kernel)(workspace, arguments...);
}

// at::empty, for a tensor that is about to be written in full. Large CPU tensors use huge pages.
at::Tensor allocate_uninitialized(at::IntArrayRef sizes, const at::TensorOptions& options);

}  // namespace torchlot
