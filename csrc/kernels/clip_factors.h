// The kernels that turn norms into clip factors, and apply them.
//
// The host never reads a norm, so that it need not synchronize with a GPU. It cannot know whether
// an example needs the float64 fallback, and so always launches those kernels, each for many
// parameters at once. In most batches they read one word and return.
#pragma once

#include <span>

#include "csrc/kernels/clip_math.h"
#include "csrc/kernels/factor.h"
#include "csrc/kernels/norm_status.h"

namespace torchlot {

// Each example's norm of each of `factors`.
struct FactorNormsArgs {
  int64_t examples;
  std::span<const Factor> factors;  // of one contiguous row each
  double* norms;                    // [factors, examples]
};

// The examples whose status is kNeedsFallback.
struct FallbackSet {
  int64_t examples;
  NormStatus* statuses;
  const bool* mask;        // null, or false for examples that are left out of the set
  uint32_t* has_fallback;  // zero if no example has that status

  [[nodiscard]] TORCHLOT_HOST_DEVICE bool is_real(int64_t example) const {
    return mask == nullptr || mask[example];
  }
  [[nodiscard]] TORCHLOT_HOST_DEVICE bool contains(int64_t example) const {
    return statuses[example] == NormStatus::kNeedsFallback && is_real(example);
  }
};

// An example's float64 norm is the norm of its row of `values`. Each slot has one writer.
struct FallbackNorms {
  double* values;  // [examples, slots], defined only for the examples of the FallbackSet
  int64_t slots;
};

// Fills `fallback.statuses` and `estimates`, and zeroes the rows of `fallback_norms` that will be
// used. `fallback.has_fallback` must start at zero.
struct ClassifyNormsArgs {
  NormView norms;
  FallbackSet fallback;
  double* estimates;
  FallbackNorms fallback_norms;

  // Returns whether the example's status is kNeedsFallback.
  [[nodiscard]] TORCHLOT_HOST_DEVICE bool classify_example(int64_t example) const {
    const NormEstimate estimate = norms.classify_norm(example);
    estimates[example] = estimate.norm;
    fallback.statuses[example] = estimate.status;
    for (int64_t slot = 0; fallback.contains(example) && slot < fallback_norms.slots; ++slot) {
      fallback_norms.values[(example * fallback_norms.slots) + slot] = 0;
    }
    return estimate.status == NormStatus::kNeedsFallback;
  }
};

// The rows of the array of clip factors. A factor of zero excludes an example, finite or not.
enum ClipFactorRow : uint8_t {
  kAllExamples,
  kBatchedExamples,       // zero for kNeedsFallback
  kReliableExamples,      // zero for kNeedsFloatScaling too
  kFloatScalingExamples,  // the difference between those two
  kClipFactorRowCount,
};

struct ClipFactorsArgs {
  ClassifyNormsArgs classified;
  const double* extra_norms;  // of the parameters on the slow path, or null
  double epsilon;
  double loss_scale;  // of the norms; the factors are divided by it
  double* norms;      // a result, without `extra_norms`
  double* factors;    // a result, [kClipFactorRowCount, examples]

  // `Norm` is the reducer of that name for double.
  template <typename Norm>
  TORCHLOT_HOST_DEVICE void compute_example(int64_t example) const {
    const FallbackSet& fallback = classified.fallback;
    double norm = classified.estimates[example];
    if (fallback.contains(example)) {
      const auto [values, slots] = classified.fallback_norms;
      auto state = Norm::lift(classified.norms.get_exact_norm(example), 0);
      for (int64_t slot = 0; slot < slots; ++slot) {
        state = Norm::combine(state, Norm::lift(values[(example * slots) + slot], 0));
      }
      norm = Norm::finalize(state, 0);
    }
    norms[example] = norm;
    norm = extra_norms != nullptr ? std::hypot(norm, extra_norms[example]) : norm;
    const double factor =
        fallback.is_real(example)
            ? compute_clip_factor(norm, classified.norms.max_norm, epsilon) / loss_scale
            : 0;
    const NormStatus status = fallback.statuses[example];
    const auto store = [&](ClipFactorRow row, bool is_included) {
      factors[(row * fallback.examples) + example] = is_included ? factor : 0;
    };
    store(kAllExamples, true);
    store(kBatchedExamples, status != NormStatus::kNeedsFallback);
    store(kReliableExamples, status == NormStatus::kReliable);
    store(kFloatScalingExamples, status == NormStatus::kNeedsFloatScaling);
  }
};

// Each example's gradient of one matrix, of shape [left.columns, right.columns]: the sum of the
// outer products of the rows of `left` and `right`, and of the rows of `values` at `row_indices`.
struct FactoredGrads {
  Factor left;
  Factor right;
  Factor values;               // may have no rows
  const int64_t* row_indices;  // [examples, values.rows]
  void* sum;                   // contiguous and of the widened type, for add_fallback_grads

  TORCHLOT_HOST_DEVICE void add_to_sum(int64_t row, int64_t column, double value) const {
    const int64_t offset = (row * right.columns) + column;
    if (right.type == c10::ScalarType::Double) {
      static_cast<double*>(sum)[offset] += value;
    } else {
      float& entry = static_cast<float*>(sum)[offset];
      entry = static_cast<float>(entry + value);
    }
  }
};

// The gradients are computed in float64 a tile at a time, and never stored. The kernel for the
// norms and the kernel for the sums compute identical values.
struct FallbackGrads {
  FallbackSet fallback;
  std::span<const FactoredGrads> matrices;
};

// output[b] = input[b] * factors[b], and zero where that factor is zero, whatever `input` holds.
struct ScaledFactor {
  Factor input;  // with contiguous rows
  const double* factors;
  void* output;  // contiguous, of the same type
};

struct ScaleExamplesArgs {
  int64_t examples;
  std::span<const ScaledFactor> arrays;
};

// A clip factor as a product of two values of `Real`, since it can be below float32's range.
template <typename Real>
struct SplitClipFactor {
  Real power_of_two;
  Real remainder;

  static TORCHLOT_HOST_DEVICE SplitClipFactor create(double factor) {
    const bool is_tiny = factor < 0x1p-100;
    return {.power_of_two = is_tiny ? Real{0x1p-100} : 1,
            .remainder = static_cast<Real>(is_tiny ? factor * 0x1p100 : factor)};
  }

  // A factor of zero gives zero, also for a NaN.
  template <typename T>
  [[nodiscard]] TORCHLOT_HOST_DEVICE T apply(T value) const {
    return static_cast<T>(remainder == 0 ? 0 : static_cast<Real>(value) * power_of_two * remainder);
  }
};

// Makes the NaNs and infinities of the examples in `fallback` finite in place, so that a clip
// factor of zero removes them. With `restores`, undoes that. The arrays may overlap.
struct HideNonFiniteArgs {
  FallbackSet fallback;
  std::span<const Factor> arrays;
  uint32_t* marks;  // one bit for each element: [sum of count_words, examples]
  bool restores;

  static constexpr int64_t count_words(const Factor& array) {
    return ceil_div(array.rows * array.columns, 32);
  }
};

}  // namespace torchlot
