// Per-example weight gradients on a GPU's tensor cores, by implicit GEMM: no patch is stored.
#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <cstdint>

#include "csrc/kernels/floats.h"

namespace torchlot {

// One spatial axis of a convolution.
struct PatchAxis {
  int input = 1;
  int output = 1;
  int kernel = 1;
  int stride = 1;
  int padding = 0;
  int dilation = 1;
  int input_stride = 0;  // in elements
};

// For each image, a matrix with a row for each output position and a column for each tap and
// channel, in that order. Offsets within one image fit an int.
struct Patches {
  static constexpr int64_t kMaxImageElements = 1 << 30;

  const void* data;
  int64_t example_stride;
  int64_t image_stride;
  int channels;
  int channel_stride;
  std::array<PatchAxis, 3> axes;

  [[nodiscard]] constexpr int count_positions() const {
    return axes[0].output * axes[1].output * axes[2].output;
  }
  [[nodiscard]] constexpr int count_columns() const {
    return axes[0].kernel * axes[1].kernel * axes[2].kernel * channels;
  }
};

// Each example's sum over its images of left^T right, accumulated in float32. Exactly one result is
// set. Every call computes identical values, so norms from one call bound the sum from another.
struct ExampleProducts {
  static constexpr int kTileRows = 128;
  static constexpr int kTileColumns = 64;
  static constexpr int kNormsPerTile = 8;

  c10::ScalarType type;  // of both operands: float32, bfloat16 or float16
  bool allows_tf32;
  int64_t examples;  // counts slices
  int64_t images_per_example;
  // For `values` only: splits each example's positions into this many slices, which count as
  // examples. That fills the device when a batch has a few large images.
  int slice_count = 1;
  int slice_length = Patches::kMaxImageElements;  // a multiple of 64
  Patches left;  // a plain matrix, with all of its positions on the last axis
  Patches right;

  float* values;          // [examples, left columns, right columns]
  double* partial_norms;  // [examples, count_tiles() * kNormsPerTile]
  float* sum;             // added to; examples whose factor is zero are not read
  const double* factors;

  [[nodiscard]] constexpr int64_t count_tiles() const {
    return ceil_div(left.count_columns(), kTileRows) *
           ceil_div(right.count_columns(), kTileColumns);
  }
};

// From contiguous [matrices, rows, columns] to contiguous [matrices, columns, rows].
struct Transpose {
  const void* input;
  void* output;
  int64_t element_bytes;  // 2 or 4
  int64_t matrices;
  int64_t rows;
  int64_t columns;
};

}  // namespace torchlot
