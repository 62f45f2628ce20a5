// Run-time dispatch among the instruction sets that the *_simd.cpp files are compiled for.
//
// A kernel is a function template whose first argument is an `Isa`. Each compilation of its source
// instantiates it only for `kCompiledIsa`. Kernels are serial: their callers parallelize.
#pragma once

#include <cstdint>
#include <type_traits>

namespace torchlot::cpu {

enum class Isa : uint8_t { kPortable, kAvx2, kAvx512 };

#if defined(CPU_CAPABILITY_AVX512)
constexpr Isa kCompiledIsa = Isa::kAvx512;
constexpr int kVectorBytes = 64;
#elif defined(CPU_CAPABILITY_AVX2)
constexpr Isa kCompiledIsa = Isa::kAvx2;
constexpr int kVectorBytes = 32;
#elif defined(CPU_CAPABILITY_DEFAULT)
constexpr Isa kCompiledIsa = Isa::kPortable;
constexpr int kVectorBytes = 16;
#endif

// The instruction set that torch selected, so ATEN_CPU_CAPABILITY controls both libraries.
Isa get_best_isa();

// Throws if torch selected a narrower instruction set than `isa`, the only one in a native build.
void validate_native_isa(Isa isa);

// Calls `body(isa)`, where `isa()` is the selected instruction set as a constant expression.
template <typename Body>
auto dispatch_isa(const Body& body) {
#ifdef TORCHLOT_NATIVE_ISA
  constexpr Isa kNativeIsa{TORCHLOT_NATIVE_ISA};
  validate_native_isa(kNativeIsa);
  return body(std::integral_constant<Isa, kNativeIsa>{});
#else
#ifdef __x86_64__
  const Isa best = get_best_isa();
  if (best == Isa::kAvx512) {
    return body(std::integral_constant<Isa, Isa::kAvx512>{});
  }
  if (best == Isa::kAvx2) {
    return body(std::integral_constant<Isa, Isa::kAvx2>{});
  }
#endif
  return body(std::integral_constant<Isa, Isa::kPortable>{});
#endif
}

}  // namespace torchlot::cpu
