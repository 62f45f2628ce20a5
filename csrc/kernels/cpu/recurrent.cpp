#include <ATen/Parallel.h>

#include "csrc/kernels/cpu/kernels.h"
#include "csrc/kernels/cpu/recurrent_simd.h"

namespace torchlot::cpu {
namespace {

constexpr int64_t kHiddenUnitsPerThread = 2048;

template <typename Job>
void run_sequences_in_parallel(const Job& args, int64_t step_count) {
  const int64_t grain =
      ceil_div(kHiddenUnitsPerThread, (step_count * args.buffers.hidden_size) + 1);
  at::parallel_for(0, args.buffers.sequence_count, grain, [&](int64_t begin, int64_t end) {
    dispatch_isa([&](auto isa) { run_sequences<isa()>(args, begin, end); });
  });
}

}  // namespace

void recurrent_forward(Workspace&, const RecurrentForwardArgs& args) {
  run_sequences_in_parallel(args, args.end_step - args.first_step);
}

void recurrent_backward(Workspace&, const RecurrentBackwardArgs& args) {
  run_sequences_in_parallel(args, /*step_count=*/1);
}

}  // namespace torchlot::cpu
