// One thread processes one hidden unit of one sequence.
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/cuda/launch.cuh"

namespace torchlot::cuda {
namespace {

constexpr int64_t count_units(const RecurrentBuffers& buffers) {
  return buffers.sequence_count * buffers.hidden_size;
}

template <typename Cell, bool writes_output>
__global__ void __launch_bounds__(kThreadsPerBlock)
    recurrent_forward_kernel(const __grid_constant__ RecurrentForwardArgs args) {
  for (int64_t task = get_global_thread_index(); task < count_units(args.buffers);
       task += get_global_thread_count()) {
    const int64_t sequence = task / args.buffers.hidden_size;
    const int64_t unit = task % args.buffers.hidden_size;
    for (int64_t step = args.first_step; step < args.end_step; ++step) {
      Cell(args.buffers, sequence, step).template run_forward<writes_output>(args, unit);
    }
  }
}

template <typename Cell>
__global__ void __launch_bounds__(kThreadsPerBlock)
    recurrent_backward_kernel(const __grid_constant__ RecurrentBackwardArgs args) {
  for (int64_t task = get_global_thread_index(); task < count_units(args.buffers);
       task += get_global_thread_count()) {
    Cell(args.buffers, task / args.buffers.hidden_size, args.step)
        .run_backward(args, task % args.buffers.hidden_size);
  }
}

}  // namespace

void recurrent_forward(Workspace& workspace, const RecurrentForwardArgs& args) {
  dispatch_cell(args.buffers, [&]<typename Cell> {
    launch_kernel("recurrent_forward", workspace,
                  ceil_div(count_units(args.buffers), kThreadsPerBlock),
                  args.outputs.data != nullptr ? recurrent_forward_kernel<Cell, true>
                                               : recurrent_forward_kernel<Cell, false>,
                  args);
  });
}

void recurrent_backward(Workspace& workspace, const RecurrentBackwardArgs& args) {
  dispatch_cell(args.buffers, [&]<typename Cell> {
    launch_kernel("recurrent_backward", workspace,
                  ceil_div(count_units(args.buffers), kThreadsPerBlock),
                  recurrent_backward_kernel<Cell>, args);
  });
}

}  // namespace torchlot::cuda
