// The clipping arithmetic that every backend shares.
#pragma once

#include <cmath>
#include <limits>

#include "csrc/elementary.h"

namespace torchlot {

// Below this, clipped gradients would be float subnormals, which have a large relative rounding
// error.
inline constexpr double kMinClipNorm = 1e-20;

// The factor that scales a gradient of this `norm` to at most `max_norm`, with a margin for
// rounding the scaled gradient to a type whose machine epsilon is `epsilon`.
//
// Zero means that the caller must skip the example. Multiplying is not enough: 0 * NaN is NaN.
TORCHLOT_HOST_DEVICE double compute_clip_factor(double norm, double max_norm, double epsilon) {
  if (!std::isfinite(norm)) {
    return 0;
  }
  const double limit = max_norm * (1 - (2 * epsilon));
  if (norm <= limit) {
    return 1;
  }
  const double factor = limit / norm;
  return factor < std::numeric_limits<double>::min() ? 0 : factor;
}

// Like `compute_clip_factor`, but returns 0 for a `norm` of 0, which may denote a masked example.
TORCHLOT_HOST_DEVICE double compute_masked_clip_factor(double norm, double max_norm,
                                                       double epsilon) {
  return norm == 0 ? 0 : compute_clip_factor(norm, max_norm, epsilon);
}

}  // namespace torchlot
