// The floating-point types that kernels accept, and a pointer to any of them.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>
#include <type_traits>
#include <variant>

namespace torchlot {

// Arithmetic and results are never narrower than float.
template <typename T>
using Widened = std::conditional_t<std::is_same_v<T, double>, double, float>;

using AnyFloatPointer = std::variant<float*, double*, c10::Half*, c10::BFloat16*>;

#define TORCHLOT_FOR_EACH_FLOAT(apply) \
  apply(float) apply(double) apply(c10::Half) apply(c10::BFloat16)

constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return (value / divisor) + (value % divisor != 0 ? 1 : 0);
}

}  // namespace torchlot
