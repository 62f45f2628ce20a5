#include "csrc/kernels/cpu/recurrent_simd.h"

namespace torchlot::cpu {
namespace {

template <typename Cell, bool writes_output>
void run_forward_steps(const RecurrentForwardArgs& args, int64_t sequence) {
  for (int64_t step = args.first_step; step < args.end_step; ++step) {
    const Cell cell(args.buffers, sequence, step);
#pragma omp simd
    for (int64_t unit = 0; unit < args.buffers.hidden_size; ++unit) {
      cell.template run_forward<writes_output>(args, unit);
    }
  }
}

}  // namespace

template <Isa isa>
void run_sequences(RecurrentForwardArgs args, int64_t begin, int64_t end) {
  dispatch_cell(args.buffers, [&]<typename Cell> {
    for (int64_t sequence = begin; sequence < end; ++sequence) {
      if (args.outputs.data != nullptr) {
        run_forward_steps<Cell, true>(args, sequence);
      } else {
        run_forward_steps<Cell, false>(args, sequence);
      }
    }
  });
}

template <Isa isa>
void run_sequences(RecurrentBackwardArgs args, int64_t begin, int64_t end) {
  dispatch_cell(args.buffers, [args, begin, end]<typename Cell> {
    for (int64_t sequence = begin; sequence < end; ++sequence) {
      const Cell cell(args.buffers, sequence, args.step);
#pragma omp simd
      for (int64_t unit = 0; unit < args.buffers.hidden_size; ++unit) {
        cell.run_backward(args, unit);
      }
    }
  });
}

template void run_sequences<kCompiledIsa>(RecurrentForwardArgs, int64_t, int64_t);
template void run_sequences<kCompiledIsa>(RecurrentBackwardArgs, int64_t, int64_t);

}  // namespace torchlot::cpu
