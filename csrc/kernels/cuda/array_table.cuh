// A JobTable of floating-point arrays, whose tasks are chunks of their elements.
#pragma once

#include <variant>

#include "csrc/kernels/cuda/job_table.cuh"

namespace torchlot::cuda {

struct ArrayEntry {
  void* values;
  c10::ScalarType type;
  int64_t length;
  int64_t row_stride;
  void* sum;
};

inline ArrayEntry make_array_entry(const AnyFloatPointer& values, int64_t length) {
  const auto make_entry = [length]<typename T>(T* data) {
    return ArrayEntry{.values = data, .type = c10::CppTypeToScalarType<T>::value, .length = length};
  };
  return std::visit(make_entry, values);
}

using ArrayTable = JobTable<ArrayEntry, 128>;

}  // namespace torchlot::cuda
