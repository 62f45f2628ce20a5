// The recurrent kernels for the sequences in [begin, end).
#pragma once

#include "csrc/kernels/cpu/isa.h"
#include "csrc/kernels/recurrent_math.h"

namespace torchlot::cpu {

template <Isa isa>
void run_sequences(RecurrentForwardArgs args, int64_t begin, int64_t end);
template <Isa isa>
void run_sequences(RecurrentBackwardArgs args, int64_t begin, int64_t end);

}  // namespace torchlot::cpu
