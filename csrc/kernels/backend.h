// The kernels that a backend provides. All are bitwise deterministic.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "csrc/kernels/clip_factors.h"
#include "csrc/kernels/example_products.h"
#include "csrc/kernels/floats.h"
#include "csrc/kernels/gram_math.h"
#include "csrc/kernels/layer_norm_math.h"
#include "csrc/kernels/recurrent_math.h"
#include "csrc/kernels/segments.h"
#include "csrc/random/chacha.h"

namespace torchlot {

// The noise key of a captured CUDA graph. Each replay derives a new key from it.
struct GraphRngState {
  Key key;
  unsigned long long replay_count;  // the type that atomicAdd takes
};

// The resources that the caller provides for one kernel call.
class Workspace {
 public:
  virtual ~Workspace() = default;

  // Uninitialized device memory, valid until the call returns.
  template <typename T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

  // The cudaStream_t to launch on.
  [[nodiscard]] virtual void* get_stream() const { return nullptr; }

  // Returns null unless the stream is capturing a CUDA graph. Then returns device memory that holds
  // `key`, is allocated outside the graph, and is never freed.
  virtual GraphRngState* allocate_graph_rng_state([[maybe_unused]] const Key& key) {
    return nullptr;
  }

 private:
  virtual void* allocate_bytes(int64_t byte_count) = 0;
};

// A read-only matrix whose rows are each contiguous.
struct RowMatrix {
  AnyFloatPointer values;
  int64_t row_stride;
  int64_t column_count;
  void* sum = nullptr;  // output: `column_count` values of the Widened type
};

// Example b is row b of every array, concatenated. Rows whose `mask` is false are not read.
struct ExampleBatch {
  std::span<const RowMatrix> arrays;
  int64_t example_count;
  const bool* mask = nullptr;
};

struct ClipLimit {
  double max_norm;
  double epsilon;  // the machine epsilon of the sums' type
};

struct NoiseTarget {
  AnyFloatPointer data;
  int64_t count;
};

// x = (x + stddev * z) * scale for every element. `key` must never be reused.
struct NoiseArgs {
  Key key;
  std::span<const NoiseTarget> targets;
  double stddev;
  double scale;
};

// Vectors of int64_t or int32_t. See csrc/sampling/padding.h.
struct PaddingArgs {
  bool is_int64;
  const void* indices;
  int64_t length;
  void* padded;
  bool* mask;
  int64_t padded_length;
};

// Where a GPU has these, the CPU has the kernels of conv_grad.h, and widens bfloat16.
struct GpuKernels {
  void (*add_fused_gram_norms)(Workspace&, const FusedGramNorms&);
  void (*compute_example_products)(Workspace&, const ExampleProducts&);
  void (*hide_non_finite)(Workspace&, const HideNonFiniteArgs&);
  void (*transpose)(Workspace&, const Transpose&);
  // Of the current device.
  bool (*has_bfloat16_tensor_cores)();
};

struct Backend {
  void (*segment_reduce)(Workspace&, const SegmentReduceArgs&);
  void (*segment_grad)(Workspace&, const SegmentGradArgs&);
  // A masked example's norm is 0.
  void (*compute_row_norms)(Workspace&, const ExampleBatch&, double* norms);
  // Fills each array's `sum`. Examples of weight zero are not read.
  void (*compute_weighted_row_sums)(Workspace&, const ExampleBatch&, const double* weights);
  // The same, with each example weighted by its clip factor.
  void (*compute_clipped_row_sums)(Workspace&, const ExampleBatch&, ClipLimit);
  void (*add_noise)(Workspace&, const NoiseArgs&);
  void (*pad_indices)(Workspace&, const PaddingArgs&);
  void (*recurrent_forward)(Workspace&, const RecurrentForwardArgs&);
  void (*recurrent_backward)(Workspace&, const RecurrentBackwardArgs&);
  void (*add_gram_norms)(Workspace&, const GramNorms&);
  void (*compute_factor_norms)(Workspace&, const FactorNormsArgs&);
  void (*compute_layer_norm_grads)(Workspace&, const LayerNormGrads&);
  void (*classify_norms)(Workspace&, const ClassifyNormsArgs&);
  void (*add_fallback_norms)(Workspace&, const FallbackGrads&, FallbackNorms);
  void (*compute_clip_factors)(Workspace&, const ClipFactorsArgs&);
  void (*scale_examples)(Workspace&, const ScaleExamplesArgs&);
  // Examples whose factor is zero are not read.
  void (*add_fallback_grads)(Workspace&, const FallbackGrads&, const double* factors);
  const GpuKernels* gpu;  // null on the CPU
};

}  // namespace torchlot
