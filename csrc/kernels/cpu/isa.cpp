#include "csrc/kernels/cpu/isa.h"

#include <ATen/Version.h>
#include <c10/util/Exception.h>

#include <string>

namespace torchlot::cpu {

Isa get_best_isa() {
  static const Isa best = [] {
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") {
      return Isa::kAvx512;
    }
    return capability == "AVX2" ? Isa::kAvx2 : Isa::kPortable;
  }();
  return best;
}

void validate_native_isa(Isa isa) {
  TORCH_CHECK(get_best_isa() >= isa,
              "torchlot was built with TORCHLOT_NATIVE=ON for a wider instruction set than torch's "
              "CPU capability, ",
              at::get_cpu_capability(),
              ". Unset ATEN_CPU_CAPABILITY, or rebuild with `make build NATIVE=OFF`.");
}

}  // namespace torchlot::cpu
