// Each example's gradients of the weight and bias of a layer norm or RMS norm, for every backend.
#pragma once

#include "csrc/elementary.h"
#include "csrc/kernels/floats.h"

namespace torchlot {

template <typename Real>
struct RowStatistics {
  Real mean;
  Real inverse_deviation;

  [[nodiscard]] TORCHLOT_HOST_DEVICE Real compute_weight_grad(Real input, Real output_grad) const {
    return (input - mean) * inverse_deviation * output_grad;
  }
};

// Every array is contiguous. The last three are of the Widened type.
struct LayerNormGrads {
  int64_t examples;
  int64_t rows;
  int64_t columns;
  AnyFloatPointer input;    // [examples, rows, columns]
  const void* output_grad;  // likewise
  const void* means;        // [examples, rows], or null for zeros
  const void* inverse_deviations;
  void* grads;  // [2, examples, columns]: of the weight, then of the bias

  template <typename Real>
  [[nodiscard]] TORCHLOT_HOST_DEVICE RowStatistics<Real> get_statistics(int64_t row) const {
    return {.mean = means != nullptr ? static_cast<const Real*>(means)[row] : 0,
            .inverse_deviation = static_cast<const Real*>(inverse_deviations)[row]};
  }
};

}  // namespace torchlot
