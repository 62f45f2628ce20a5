// Registers the CUDA kernels. The driver is not initialized until a kernel runs.
#include "torch_ext/backend.h"

#include <ATen/ops/empty.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <mutex>

#include "csrc/kernels/cuda/kernels.h"

namespace torchlot {
namespace {

void* get_current_stream(c10::Device device) {
  return c10::cuda::getCurrentCUDAStream(device.index()).stream();
}

bool is_stream_capturing(c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
}

GraphRngState* allocate_graph_rng_state(c10::Device device, const Key& key) {
  if (!is_stream_capturing(device)) {
    return nullptr;
  }
  // The copy runs on a stream that is not being captured, so the graph holds only its address.
  c10::cuda::CUDAStream side_stream =
      c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index());
  while (side_stream == c10::cuda::getCurrentCUDAStream(device.index())) {
    side_stream = c10::cuda::getStreamFromPool(/*isHighPriority=*/true, device.index());
  }
  const c10::cuda::CUDAStreamCaptureModeGuard capture_mode_guard(cudaStreamCaptureModeRelaxed);
  const c10::cuda::CUDAStreamGuard stream_guard(side_stream);
  const GraphRngState state{.key = key};
  const at::Tensor memory = at::empty({sizeof(state)}, at::TensorOptions(at::kByte).device(device));
  C10_CUDA_CHECK(cudaMemcpyAsync(memory.data_ptr(), &state, sizeof(state), cudaMemcpyHostToDevice,
                                 side_stream.stream()));
  side_stream.synchronize();

  // There is no notification when the last copy of a graph is destroyed, so these bytes are never
  // freed.
  static std::mutex mutex;
  static auto* const allocations = new std::vector<at::Tensor>;
  const std::scoped_lock lock(mutex);
  return static_cast<GraphRngState*>(allocations->emplace_back(memory).data_ptr());
}

[[maybe_unused]] const bool kRegistered = [] {
  set_backend(c10::kCUDA, {.kernels = &cuda::kBackend,
                           .get_current_stream = get_current_stream,
                           .allocate_graph_rng_state = allocate_graph_rng_state,
                           .is_capturing = is_stream_capturing});
  return true;
}();

}  // namespace
}  // namespace torchlot
