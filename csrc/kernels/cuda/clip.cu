#include <bit>
#include <optional>
#include <vector>

#include "csrc/kernels/clip_math.h"
#include "csrc/kernels/cuda/array_table.cuh"
#include "csrc/kernels/cuda/collectives.cuh"
#include "csrc/kernels/cuda/elements.cuh"
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/cuda/vectors.cuh"
#include "csrc/kernels/reducers.h"

namespace torchlot::cuda {
namespace {

constexpr int64_t kNormChunkLength = 8192;
// Sums with few columns are also split by rows, until there are about this many blocks.
constexpr int64_t kTargetBlockCount = 2048;
// The number of loads that a thread keeps in flight.
template <typename T>
constexpr int kBatchSize = sizeof(T) == 8 ? 2 : 8;
// The consecutive elements that a thread loads at once, if they are aligned.
constexpr int kLoadWidth = 4;
constexpr int kSumChunkLength = kLoadWidth * kThreadsPerBlock;

// Elements from `count` on are zero, and are not read.
template <typename T>
__device__ Vector<T, kLoadWidth> load_elements(const T* values, int64_t count, bool is_aligned) {
  Vector<T, kLoadWidth> vector{};
  if (is_aligned && count >= kLoadWidth) {
    vector = *reinterpret_cast<const Vector<T, kLoadWidth>*>(values);
  } else {
#pragma unroll
    for (int i = 0; i < kLoadWidth; ++i) {
      if (i < count) {
        vector.values[i] = values[i];
      }
    }
  }
  return vector;
}

template <typename T>
__device__ bool is_load_aligned(const T* values, int64_t stride) {
  return reinterpret_cast<uintptr_t>(values) % sizeof(Vector<T, kLoadWidth>) == 0 &&
         stride % kLoadWidth == 0;
}

// Calls `body(i, vector)` for i below kBatchSize, with the loads of all of them in flight first.
// `get_count(i)` is the number of elements to read at `values + i * stride`.
template <typename T, typename GetCount, typename Body>
__device__ void for_each_vector(const T* values, int64_t stride, const GetCount& get_count,
                                const Body& body) {
  std::array<Vector<T, kLoadWidth>, kBatchSize<T>> vectors;
  const bool is_aligned = is_load_aligned(values, stride);
#pragma unroll
  for (int i = 0; i < kBatchSize<T>; ++i) {
    vectors[i] = load_elements(values + (i * stride), get_count(i), is_aligned);
  }
#pragma unroll
  for (int i = 0; i < kBatchSize<T>; ++i) {
    body(i, vectors[i]);
  }
}

// The number of lanes that reduce `count` values together.
int select_lane_count(int64_t count) {
  return static_cast<int>(std::bit_floor<uint64_t>(std::clamp<int64_t>(count / 4, 1, kWarpSize)));
}

// Returns a double, since the norm of floats can overflow float. Lane 0 receives the result.
template <typename T>
__device__ double compute_warp_norm(const T* values, int count) {
  const Norm<Widened<T>> norm;
  auto state = norm.identity();
  constexpr int kStride = kLoadWidth * kWarpSize;
  for (int first = kLoadWidth * get_lane_index(); first < count; first += kBatchSize<T> * kStride) {
    for_each_vector(
        values + first, kStride, [&](int i) { return count - first - (i * kStride); },
        [&](int, const auto& vector) {
#pragma unroll
          for (const T value : vector.values) {
            state = norm.combine(state, norm.lift(value, 0));
          }
        });
  }
  state = reduce_lanes(norm, state);
  if constexpr (std::is_same_v<T, double>) {
    return norm.finalize(state, 0);
  } else {
    return std::sqrt(state.a);
  }
}

// One warp per chunk of each row. The order is reversed, so that the first columns are still cached
// when the sums start from them.
__global__ void __launch_bounds__(kThreadsPerBlock, 4)
    chunk_norms_kernel(const __grid_constant__ ArrayTable table, int64_t row_count,
                       const bool* mask, int64_t chunks_per_row, double* chunk_norms) {
  for (int64_t task = (row_count * table.task_count) - 1 - get_global_warp_index(); task >= 0;
       task -= get_global_warp_count()) {
    const int64_t row = task % row_count;
    const int64_t chunk = task / row_count;
    const int index = table.find_job(chunk);
    const ArrayEntry& array = table.jobs[index];
    const int64_t begin = (chunk - table.first_tasks[index]) * kNormChunkLength;
    const int64_t length = mask == nullptr || mask[row]
                               ? std::min(array.length - begin, int64_t{kNormChunkLength})
                               : 0;
    visit_floats(array.type, array.values, [&](const auto* values) {
      const double norm =
          compute_warp_norm(values + (row * array.row_stride) + begin, static_cast<int>(length));
      if (get_lane_index() == 0) {
        chunk_norms[(row * chunks_per_row) + table.earlier_tasks + chunk] = norm;
      }
    });
  }
}

// `lane_count` threads per row. Outputs each row's norm, or its clip factor.
__global__ void row_norms_kernel(const double* chunk_norms, int64_t row_count,
                                 int64_t chunks_per_row, int lane_count, bool outputs_clip_factors,
                                 ClipLimit limit, double* output) {
  using Reducer = Norm<double>;
  for (int64_t thread = get_global_thread_index();
       thread - get_lane_index() < row_count * lane_count; thread += get_global_thread_count()) {
    const int64_t row = thread / lane_count;
    const int lane = get_lane_index() % lane_count;
    const auto partial = reduce_strided<4>(
        Reducer{}, lane, row < row_count ? chunks_per_row : 0, lane_count, [&](int64_t chunk) {
          return Reducer::lift(chunk_norms[(row * chunks_per_row) + chunk], 0);
        });
    const double norm = Reducer::finalize(reduce_lanes(Reducer{}, partial, lane_count), 0);
    if (lane == 0 && row < row_count) {
      output[row] = outputs_clip_factors
                        ? compute_masked_clip_factor(norm, limit.max_norm, limit.epsilon)
                        : norm;
    }
  }
}

// Maps `table_column` to an array and its column. Table columns are numbered consecutively, with
// each array padded to full chunks.
__device__ std::pair<const ArrayEntry&, int64_t> locate_column(const ArrayTable& table,
                                                               int64_t table_column) {
  const int index = table.find_job(table_column / kSumChunkLength);
  return {table.jobs[index], table_column - (table.first_tasks[index] * kSumChunkLength)};
}

__device__ void store_sum(const ArrayEntry& array, int64_t column, double sum) {
  if (array.type == c10::ScalarType::Double) {
    static_cast<double*>(array.sum)[column] = sum;
  } else {
    static_cast<float*>(array.sum)[column] = static_cast<float>(sum);
  }
}

using ColumnSums = std::array<double, kLoadWidth>;

template <typename T>
__device__ ColumnSums compute_weighted_sums(const T* values, int64_t row_stride,
                                            int64_t column_count, const double* weights,
                                            int64_t row_count) {
  ColumnSums sums{};
  for (int64_t row = 0; row < row_count; row += kBatchSize<T>) {
    const auto get_weight = [&](int i) { return row + i < row_count ? weights[row + i] : 0; };
    for_each_vector(
        values + (row * row_stride), row_stride,
        [&](int i) { return get_weight(i) != 0 ? column_count : 0; },
        [&](int i, const auto& vector) {
#pragma unroll
          for (int j = 0; j < kLoadWidth; ++j) {
            sums[j] += get_weight(i) * static_cast<Widened<T>>(vector.values[j]);
          }
        });
  }
  return sums;
}

// One thread per kLoadWidth columns of each band of rows. A single band needs no `band_sums`.
__global__ void __launch_bounds__(kThreadsPerBlock, 3)
    band_sums_kernel(const __grid_constant__ ArrayTable table, int64_t row_count,
                     const double* weights, int64_t band_count, int64_t rows_per_band,
                     double* band_sums) {
  for (int64_t task = get_block_index(); task < band_count * table.task_count;
       task += get_block_count()) {
    const int64_t band = task % band_count;
    const int64_t table_column =
        (task / band_count * kSumChunkLength) + (int64_t{kLoadWidth} * get_thread_index());
    const auto [array, column] = locate_column(table, table_column);
    if (column >= array.length) {
      continue;
    }
    const int64_t first = band * rows_per_band;
    ColumnSums sums;
    visit_floats(array.type, array.values, [&](const auto* values) {
      sums = compute_weighted_sums(values + (first * array.row_stride) + column, array.row_stride,
                                   array.length - column, weights + first,
                                   std::min(rows_per_band, row_count - first));
    });
#pragma unroll
    for (int j = 0; j < kLoadWidth; ++j) {
      if (band_count > 1) {
        band_sums[(band * table.task_count * kSumChunkLength) + table_column + j] = sums[j];
      } else if (column + j < array.length) {
        store_sum(array, column + j, sums[j]);
      }
    }
  }
}

// `lane_count` threads per column.
__global__ void combine_bands_kernel(const __grid_constant__ ArrayTable table, int64_t band_count,
                                     int lane_count, const double* band_sums) {
  const Sum<float> reducer{};
  const int64_t table_column_count = table.task_count * kSumChunkLength;
  for (int64_t thread = get_global_thread_index(); thread < table_column_count * lane_count;
       thread += get_global_thread_count()) {
    const int64_t table_column = thread / lane_count;
    const int lane = get_lane_index() % lane_count;
    const auto [array, column] = locate_column(table, table_column);
    const auto partial = reduce_strided<16>(
        reducer, lane, column < array.length ? band_count : 0, lane_count, [&](int64_t band) {
          return Fields<double>{.a = band_sums[(band * table_column_count) + table_column]};
        });
    const double sum = reduce_lanes(reducer, partial, lane_count).a;
    if (lane == 0 && column < array.length) {
      store_sum(array, column, sum);
    }
  }
}

std::vector<ArrayEntry> make_array_entries(const ExampleBatch& examples) {
  std::vector<ArrayEntry> entries;
  for (const RowMatrix& array : examples.arrays) {
    ArrayEntry& entry = entries.emplace_back(make_array_entry(array.values, array.column_count));
    entry.row_stride = array.row_stride;
    entry.sum = array.sum;
  }
  return entries;
}

void compute_norms_or_clip_factors(Workspace& workspace, const ExampleBatch& examples,
                                   std::optional<ClipLimit> limit, double* output) {
  int64_t chunks_per_row = 0;
  for (const RowMatrix& array : examples.arrays) {
    chunks_per_row += ceil_div(array.column_count, kNormChunkLength);
  }
  auto* chunk_norms = workspace.allocate<double>(examples.example_count * chunks_per_row);
  ArrayTable::for_each_table(
      make_array_entries(examples),
      [](const ArrayEntry& array) { return ceil_div(array.length, kNormChunkLength); },
      [&](const ArrayTable& table) {
        launch_kernel("chunk_norms", workspace,
                      ceil_div(examples.example_count * table.task_count, kWarpsPerBlock),
                      chunk_norms_kernel, table, examples.example_count, examples.mask,
                      chunks_per_row, chunk_norms);
      });
  const int lane_count = select_lane_count(chunks_per_row);
  launch_kernel("row_norms", workspace,
                ceil_div(examples.example_count * lane_count, kThreadsPerBlock), row_norms_kernel,
                chunk_norms, examples.example_count, chunks_per_row, lane_count, limit.has_value(),
                limit.value_or(ClipLimit{}), output);
}

}  // namespace

void compute_row_norms(Workspace& workspace, const ExampleBatch& examples, double* norms) {
  compute_norms_or_clip_factors(workspace, examples, std::nullopt, norms);
}

void compute_weighted_row_sums(Workspace& workspace, const ExampleBatch& examples,
                               const double* weights) {
  ArrayTable::for_each_table(
      make_array_entries(examples),
      [](const ArrayEntry& array) { return ceil_div(array.length, kSumChunkLength); },
      [&](const ArrayTable& table) {
        const int64_t max_band_count =
            std::max<int64_t>(kTargetBlockCount / (table.task_count + 1), 1);
        const int64_t rows_per_band =
            kBatchSize<float> *
            std::max<int64_t>(ceil_div(examples.example_count, max_band_count * kBatchSize<float>),
                              2);
        const int64_t band_count =
            std::max<int64_t>(ceil_div(examples.example_count, rows_per_band), 1);
        auto* band_sums =
            band_count == 1
                ? nullptr
                : workspace.allocate<double>(band_count * table.task_count * kSumChunkLength);
        launch_kernel("band_sums", workspace, band_count * table.task_count, band_sums_kernel,
                      table, examples.example_count, weights, band_count, rows_per_band, band_sums);
        if (band_count > 1) {
          const int lane_count = select_lane_count(band_count / 4);
          launch_kernel("combine_bands", workspace, table.task_count * kLoadWidth * lane_count,
                        combine_bands_kernel, table, band_count, lane_count, band_sums);
        }
      });
}

void compute_clipped_row_sums(Workspace& workspace, const ExampleBatch& examples, ClipLimit limit) {
  auto* weights = workspace.allocate<double>(examples.example_count);
  compute_norms_or_clip_factors(workspace, examples, limit, weights);
  compute_weighted_row_sums(workspace, examples, weights);
}

}  // namespace torchlot::cuda
