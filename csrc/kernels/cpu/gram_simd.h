#pragma once

#include "csrc/kernels/cpu/isa.h"
#include "csrc/kernels/gram_math.h"

namespace torchlot::cpu {

template <Isa isa>
void compute_chunk_gram(const GramChunk& chunk);

}  // namespace torchlot::cpu
