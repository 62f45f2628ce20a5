// Loads and stores of matrices whose type is known only at run time. The type is dispatched once
// per batch of elements, so one kernel handles every type.
#pragma once

#include <array>

#include "csrc/kernels/cuda/launch.cuh"

namespace torchlot::cuda {

// Calls `body(pointer)`. If `Value` is float, the matrix must be float, float16 or bfloat16.
template <typename Value, typename Body>
__device__ void visit_elements(const Matrix& matrix, int64_t index, const Body& body) {
  const auto visit_as = [&]<typename T>(T) { body(static_cast<T*>(matrix.data) + index); };
  if (matrix.type == c10::CppTypeToScalarType<Value>::value) {
    visit_as(Value{});
  } else if constexpr (std::is_same_v<Value, float>) {
    matrix.type == c10::ScalarType::Half ? visit_as(c10::Half{}) : visit_as(c10::BFloat16{});
  } else {
    visit_type(matrix.type, visit_as);
  }
}

// A compile-time stride, which needs no address arithmetic.
template <int64_t step>
using StaticStride = std::integral_constant<int64_t, step>;

// Without the asm barrier the compiler multiplies out every address: ten instructions instead of
// two.
template <typename T, typename Step>
__device__ T* advance_pointer(T* address, Step step) {
  address += step;
#ifdef __CUDA_ARCH__
  if constexpr (std::is_integral_v<Step>) {
    asm("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
  }
#endif
  return address;
}

// Calls `body(i, address + i * step)` for each i below both `batch_size` and `count`.
template <int batch_size, typename T, typename Step, typename Body>
__device__ void for_each_address(T* address, Step step, int count, const Body& body) {
  const auto visit_up_to = [&](int limit) {
#pragma unroll
    for (int i = 0; i < batch_size; ++i, address = advance_pointer(address, step)) {
      if (i < limit) {
        body(i, address);
      }
    }
  };
  // The common case, a full batch, is compiled without bounds checks.
  count >= batch_size ? visit_up_to(batch_size) : visit_up_to(count);
}

// Elements from index `count` on are zero.
template <typename Value, int batch_size, typename T, typename Step>
__device__ std::array<Value, batch_size> load_batch(const T* first, Step step, int count) {
  std::array<T, batch_size> stored{};
  for_each_address<batch_size>(first, step, count,
                               [&](int i, const T* address) { stored[i] = *address; });
  std::array<Value, batch_size> values;
#pragma unroll
  for (int i = 0; i < batch_size; ++i) {
    values[i] =
        static_cast<Value>(stored[i]);  // NOLINT(bugprone-signed-char-misuse): int8 is numeric
  }
  return values;
}

template <typename Value, int batch_size, typename Step>
__device__ std::array<Value, batch_size> load_batch(const Matrix& matrix, int64_t index, Step step,
                                                    int count) {
  std::array<Value, batch_size> values;
  visit_elements<Value>(matrix, index, [&](const auto* first) {
    values = load_batch<Value, batch_size>(first, step, count);
  });
  return values;
}

// Returns false if an integer overflows the matrix's type.
template <typename Value>
__device__ bool store(const Matrix& matrix, int64_t index, Value value) {
  bool in_range = true;
  visit_elements<Value>(matrix, index,
                        [&](auto* address) { in_range = store_converted(*address, value); });
  return in_range;
}

}  // namespace torchlot::cuda
