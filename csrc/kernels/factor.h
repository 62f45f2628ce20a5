// One factor of per-example gradients, as the kernels see it.
#pragma once

#include <c10/core/ScalarType.h>

#include "csrc/elementary.h"
#include "csrc/kernels/floats.h"

namespace torchlot {

// Calls `body(typed pointer)`. Unlike std::visit, this can run on the device.
template <typename Body>
TORCHLOT_HOST_DEVICE void visit_floats(c10::ScalarType type, void* data, const Body& body) {
  using enum c10::ScalarType;
  if (type == Float) {
    body(static_cast<float*>(data));
  } else if (type == Double) {
    body(static_cast<double*>(data));
  } else if (type == Half) {
    body(static_cast<c10::Half*>(data));
  } else {
    body(static_cast<c10::BFloat16*>(data));
  }
}

// A strided floating-point array of shape [examples, rows, columns].
struct Factor {
  void* data;
  c10::ScalarType type;
  int64_t rows;
  int64_t columns;
  int64_t example_stride;
  int64_t row_stride;
  int64_t column_stride;

  [[nodiscard]] TORCHLOT_HOST_DEVICE int64_t get_offset(int64_t example, int64_t row,
                                                        int64_t column) const {
    return (example * example_stride) + (row * row_stride) + (column * column_stride);
  }
};

}  // namespace torchlot
