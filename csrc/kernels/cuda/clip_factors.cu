// Computes the clip factors, applies them to factors, and keeps NaNs out of the batch's products.
#include "csrc/kernels/cuda/fallback.cuh"
#include "csrc/kernels/cuda/job_table.cuh"
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/cuda/vectors.cuh"
#include "csrc/kernels/reducers.h"

namespace torchlot::cuda {
namespace {

using ScaleTable = JobTable<ScaledFactor, 32>;
using FactorTable = JobTable<Factor, 32>;

// The loads that a thread has in flight.
constexpr int kScaleBatch = 4;

// A warp for each example of each factor.
__global__ void factor_norms_kernel(const __grid_constant__ FactorTable table, int64_t examples,
                                    double* norms) {
  using Reducer = Norm<double>;
  for (int64_t task = get_global_warp_index(); task < table.task_count;
       task += get_global_warp_count()) {
    const Factor& factor = table.jobs[task / examples];
    visit_floats(factor.type, factor.data, [&](const auto* data) {
      const auto* row = data + factor.get_offset(task % examples, 0, 0);
      const auto state =
          reduce_strided<8>(Reducer{}, get_lane_index(), factor.columns, kWarpSize,
                            [&](int64_t column) { return Reducer::lift(row[column], 0); });
      const double norm = Reducer::finalize(reduce_lanes(Reducer{}, state), 0);
      if (get_lane_index() == 0) {
        norms[task] = norm;
      }
    });
  }
}

__global__ void classify_norms_kernel(const __grid_constant__ ClassifyNormsArgs args) {
  for (int64_t i = get_global_thread_index(); i < args.norms.examples;
       i += get_global_thread_count()) {
    if (args.classify_example(i)) {
      atomicOr(args.fallback.has_fallback, 1U);
    }
  }
}

__global__ void clip_factors_kernel(const __grid_constant__ ClipFactorsArgs args) {
  for (int64_t i = get_global_thread_index(); i < args.classified.norms.examples;
       i += get_global_thread_count()) {
    args.compute_example<Norm<double>>(i);
  }
}

// The number of elements that one load can take.
TORCHLOT_HOST_DEVICE int get_scale_width(const Factor& input) {
  int width = 0;
  visit_floats(input.type, input.data, [&]<typename T>(T*) { width = kVectorWidth<T>; });
  const int64_t lengths = input.columns | input.row_stride | input.example_stride;
  return is_vector_aligned(input.data) && (lengths & (width - 1)) == 0 ? width : 1;
}

template <int width, typename T>
__device__ void scale_chunk(const ScaledFactor& array, const T* input, int64_t examples,
                            int64_t chunk) {
  using Values = Vector<T, width>;
  const int64_t row_length = array.input.columns / width;
  const int64_t count = examples * array.input.rows * row_length;
  const int64_t first = (chunk * kScaleBatch * kThreadsPerBlock) + get_thread_index();
  std::array<Values, kScaleBatch> vectors;
  std::array<double, kScaleBatch> factors;
#pragma unroll
  for (int i = 0; i < kScaleBatch; ++i) {
    const int64_t index = std::min(first + (int64_t{i} * kThreadsPerBlock), count - 1);
    const int64_t row = index / row_length;
    const int64_t example = row / array.input.rows;
    vectors[i] = *reinterpret_cast<const Values*>(
        input + array.input.get_offset(example, row - (example * array.input.rows),
                                       (index - (row * row_length)) * width));
    factors[i] = array.factors[example];
  }
#pragma unroll
  for (int i = 0; i < kScaleBatch; ++i) {
#pragma unroll
    for (T& value : vectors[i].values) {
      value = SplitClipFactor<Widened<T>>::create(factors[i]).apply(value);
    }
    if (const int64_t index = first + (int64_t{i} * kThreadsPerBlock); index < count) {
      static_cast<Values*>(array.output)[index] = vectors[i];
    }
  }
}

__global__ void __launch_bounds__(kThreadsPerBlock, 4)
    scale_examples_kernel(const __grid_constant__ ScaleTable table, int64_t examples) {
  for (int64_t task = get_block_index(); task < table.task_count; task += get_block_count()) {
    const int index = table.find_job(task);
    const ScaledFactor& array = table.jobs[index];
    const int64_t chunk = task - table.first_tasks[index];
    visit_floats(array.input.type, array.input.data, [&]<typename T>(const T* input) {
      if (get_scale_width(array.input) > 1) {
        scale_chunk<kVectorWidth<T>>(array, input, examples, chunk);
      } else {
        scale_chunk<1>(array, input, examples, chunk);
      }
    });
  }
}

// The top bit of the exponent is the second bit of the last byte in every type. Clearing it leaves
// a NaN or an infinity between 1 and 2 in magnitude, with its other bits unchanged. Both writes are
// idempotent, so arrays may overlap.
template <typename T>
__device__ void set_top_exponent_bit(T* value, bool is_set) {
  uint8_t& byte = reinterpret_cast<uint8_t*>(value)[sizeof(T) - 1];
  byte = is_set ? byte | 0x40U : byte & ~0x40U;
}

// A warp for each word of marks.
__global__ void hide_non_finite_kernel(const __grid_constant__ FactorTable table,
                                       FallbackSet fallback, uint32_t* all_marks, bool restores) {
  for_each_fallback_example(fallback, [&](int64_t example) {
    uint32_t* marks = all_marks + (example * table.task_count);
    for (int64_t word = get_global_warp_index(); word < table.task_count;
         word += get_global_warp_count()) {
      const int index = table.find_job(word);
      const Factor& array = table.jobs[index];
      const int64_t element = ((word - table.first_tasks[index]) * kWarpSize) + get_lane_index();
      const int64_t row = element / array.columns;
      visit_floats(array.type, array.data, [&]<typename T>(T* data) {
        T* value = data + array.get_offset(example, row, element % array.columns);
        const uint32_t marked =
            restores
                ? marks[word]
                : ballot_lanes(row < array.rows && !std::isfinite(static_cast<Widened<T>>(*value)));
        if ((marked & (1U << get_lane_index())) != 0) {
          set_top_exponent_bit(value, restores);
        }
        if (!restores && get_lane_index() == 0) {
          marks[word] = marked;
        }
      });
    }
  });
}

}  // namespace

void compute_factor_norms(Workspace& workspace, const FactorNormsArgs& args) {
  const auto count_tasks = [&](const Factor&) { return args.examples; };
  FactorTable::for_each_table(args.factors, count_tasks, [&](const FactorTable& table) {
    launch_kernel("factor_norms", workspace, ceil_div(table.task_count, kWarpsPerBlock),
                  factor_norms_kernel, table, args.examples, args.norms + table.earlier_tasks);
  });
}

void classify_norms(Workspace& workspace, const ClassifyNormsArgs& args) {
  launch_kernel("classify_norms", workspace, ceil_div(args.norms.examples, kThreadsPerBlock),
                classify_norms_kernel, args);
}

void compute_clip_factors(Workspace& workspace, const ClipFactorsArgs& args) {
  launch_kernel("clip_factors", workspace,
                ceil_div(args.classified.norms.examples, kThreadsPerBlock), clip_factors_kernel,
                args);
}

void scale_examples(Workspace& workspace, const ScaleExamplesArgs& args) {
  const auto count_chunks = [&](const ScaledFactor& array) {
    const Factor& input = array.input;
    const int64_t width = get_scale_width(input);
    return ceil_div(args.examples * input.rows * input.columns,
                    width * kScaleBatch * kThreadsPerBlock);
  };
  ScaleTable::for_each_table(args.arrays, count_chunks, [&](const ScaleTable& table) {
    launch_kernel("scale_examples", workspace, table.task_count, scale_examples_kernel, table,
                  args.examples);
  });
}

void hide_non_finite(Workspace& workspace, const HideNonFiniteArgs& args) {
  FactorTable::for_each_table(
      args.arrays, HideNonFiniteArgs::count_words, [&](const FactorTable& table) {
        launch_kernel("hide_non_finite", workspace,
                      ceil_div(std::min(table.task_count, count_resident_warps()), kWarpsPerBlock),
                      hide_non_finite_kernel, table, args.fallback,
                      args.marks + (args.fallback.examples * table.earlier_tasks), args.restores);
      });
}

}  // namespace torchlot::cuda
