#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/cuda/launch.cuh"
#include "csrc/sampling/padding.h"

namespace torchlot::cuda {
namespace {

template <typename Index>
__global__ void pad_kernel(PaddingArgs args) {
  for (int64_t position = get_global_thread_index(); position < args.padded_length;
       position += get_global_thread_count()) {
    pad_position<Index>(args, position);
  }
}

}  // namespace

void pad_indices(Workspace& workspace, const PaddingArgs& args) {
  launch_kernel("pad", workspace, ceil_div(args.padded_length, kThreadsPerBlock),
                args.is_int64 ? pad_kernel<int64_t> : pad_kernel<int32_t>, args);
}

}  // namespace torchlot::cuda
