#include "csrc/kernels/cpu/kernels.h"
#include "csrc/sampling/padding.h"

namespace torchlot::cpu {

void pad_indices(Workspace&, const PaddingArgs& args) {
  for (int64_t position = 0; position < args.padded_length; ++position) {
    args.is_int64 ? pad_position<int64_t>(args, position) : pad_position<int32_t>(args, position);
  }
}

}  // namespace torchlot::cpu
