#include <ATen/Parallel.h>

#include "csrc/kernels/cpu/chunks.h"
#include "csrc/kernels/cpu/kernels.h"
#include "csrc/kernels/reducers.h"

namespace torchlot::cpu {
namespace {

template <typename T>
void scale_rows(const ScaledFactor& array, const T* input, int64_t begin, int64_t end) {
  const int64_t columns = array.input.columns;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t example = row / array.input.rows;
    const T* values = input + array.input.get_offset(example, row % array.input.rows, 0);
    T* output = static_cast<T*>(array.output) + (row * columns);
    const auto factor = SplitClipFactor<Widened<T>>::create(array.factors[example]);
    for (int64_t column = 0; column < columns; ++column) {
      output[column] = factor.apply(values[column]);
    }
  }
}

}  // namespace

void compute_factor_norms(Workspace& workspace, const FactorNormsArgs& args) {
  for (double* norms = args.norms; const Factor& factor : args.factors) {
    visit_floats(factor.type, factor.data, [&](auto* data) {
      const RowMatrix rows{
          .values = data, .row_stride = factor.example_stride, .column_count = factor.columns};
      compute_row_norms(workspace, {.arrays = {&rows, 1}, .example_count = args.examples}, norms);
    });
    norms += args.examples;
  }
}

void classify_norms(Workspace&, const ClassifyNormsArgs& args) {
  for (int64_t example = 0; example < args.norms.examples; ++example) {
    *args.fallback.has_fallback |= args.classify_example(example) ? 1U : 0U;
  }
}

void compute_clip_factors(Workspace&, const ClipFactorsArgs& args) {
  for (int64_t example = 0; example < args.classified.norms.examples; ++example) {
    args.compute_example<Norm<double>>(example);
  }
}

void scale_examples(Workspace&, const ScaleExamplesArgs& args) {
  for (const ScaledFactor& array : args.arrays) {
    const int64_t grain = ceil_div(kGrainSize, array.input.columns + 1);
    at::parallel_for(0, args.examples * array.input.rows, grain, [&](int64_t begin, int64_t end) {
      visit_floats(array.input.type, array.input.data,
                   [&](const auto* input) { scale_rows(array, input, begin, end); });
    });
  }
}

}  // namespace torchlot::cpu
