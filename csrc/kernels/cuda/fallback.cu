// One example's gradient of a matrix, in float64: once for its norm, and again for the sum.
#include "csrc/kernels/cuda/elements.cuh"
#include "csrc/kernels/cuda/fallback.cuh"
#include "csrc/kernels/cuda/job_table.cuh"
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/reducers.h"

namespace torchlot::cuda {
namespace {

// A task is a square tile of one matrix. A warp computes it, with a column for each lane.
using MatrixTable = JobTable<FactoredGrads, 32>;
constexpr int kTile = kWarpSize;
// This many rows of the left factor are in shared memory at a time.
constexpr int kSlab = 8;

using Column = std::array<double, kTile>;

struct alignas(16) Slab {
  std::array<Column, kSlab> rows;
};

struct Tile {
  const FactoredGrads& matrix;
  int64_t top;
  int64_t column;  // this lane's
};

int64_t count_tiles(const FactoredGrads& matrix) {
  return ceil_div(matrix.left.columns, kTile) * ceil_div(matrix.right.columns, kTile);
}

__device__ Tile get_tile(const MatrixTable& table, int64_t task) {
  const int index = table.find_job(task);
  const FactoredGrads& matrix = table.jobs[index];
  const int64_t tile = task - table.first_tasks[index];
  const int64_t tiles_per_row = ceil_div(matrix.right.columns, kTile);
  return {.matrix = matrix,
          .top = tile / tiles_per_row * kTile,
          .column = (tile % tiles_per_row * kTile) + get_lane_index()};
}

// Values outside the factor are zero.
template <int row_count>
__device__ std::array<double, row_count> load_rows(const Factor& factor, int64_t example,
                                                   int64_t row, int64_t column) {
  const int64_t count = column < factor.columns ? factor.rows - row : 0;
  std::array<double, row_count> values;
  visit_floats(factor.type, factor.data, [&](const auto* data) {
    values = load_batch<double, row_count>(data + factor.get_offset(example, row, column),
                                           factor.row_stride,
                                           static_cast<int>(std::min<int64_t>(count, row_count)));
  });
  return values;
}

// Entries outside the matrix are zero, if the example is finite.
__device__ Column compute_column(const Tile& tile, int64_t example) {
  __shared__ std::array<Slab, kWarpsPerBlock> slabs;
  Slab& slab = slabs[get_warp_index()];
  const FactoredGrads& matrix = tile.matrix;
  Column sums{};
  for (int64_t t = 0; t < matrix.left.rows; t += kSlab) {
    const auto lefts = load_rows<kSlab>(matrix.left, example, t, tile.top + get_lane_index());
    const auto rights = load_rows<kSlab>(matrix.right, example, t, tile.column);
    __syncwarp();  // the previous slab has been read
#pragma unroll
    for (int step = 0; step < kSlab; ++step) {
      slab.rows[step][get_lane_index()] = lefts[step];
    }
    __syncwarp();
#pragma unroll
    for (int step = 0; step < kSlab; ++step) {
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
        // Explicit, so that the compiler cannot round the two kernels' sums differently.
        sums[i] = std::fma(slab.rows[step][i], rights[step], sums[i]);
      }
    }
  }
  const int64_t* rows = matrix.row_indices + (example * matrix.values.rows);
  for_each_index_if(
      matrix.values.rows,
      [&](int64_t t) { return rows[t] >= tile.top && rows[t] < tile.top + kTile; },
      [&](int64_t t) {
        // Using it as an index would move the sums out of registers.
        const auto row = static_cast<int>(rows[t] - tile.top);
        const double value = load_rows<1>(matrix.values, example, t, tile.column)[0];
#pragma unroll
        for (int i = 0; i < kTile; ++i) {
          sums[i] += i == row ? value : 0;
        }
      });
  return sums;
}

// A warp for each slot of each group. The examples are assigned to the groups round-robin.
__global__ void __launch_bounds__(kThreadsPerBlock, 2)
    fallback_norms_kernel(const __grid_constant__ MatrixTable table, FallbackSet fallback,
                          FallbackNorms norms, int64_t used_slots, int64_t groups) {
  using Reducer = Norm<double>;
  for (int64_t task = get_global_warp_index(); task < groups * used_slots;
       task += get_global_warp_count()) {
    const int64_t slot = task % used_slots;
    int64_t example_count = 0;
    for_each_fallback_example(fallback, [&](int64_t example) {
      if (example_count++ % groups != task / used_slots) {
        return;
      }
      double& norm = norms.values[(example * norms.slots) + slot];
      auto state = Reducer::lift(get_lane_index() == 0 ? norm : 0, 0);
      // A NaN decides the result.
      for (int64_t index = slot;
           index < table.task_count && ballot_lanes(std::isnan(Reducer::finalize(state, 0))) == 0;
           index += used_slots) {
        const Column sums = compute_column(get_tile(table, index), example);
        auto part = Reducer::identity();
#pragma unroll
        for (const double entry : sums) {
          part = Reducer::combine(part, Reducer::lift(entry, 0));
        }
        state = Reducer::combine(state, part);
      }
      state = reduce_lanes(Reducer{}, state);
      if (get_lane_index() == 0) {
        norm = Reducer::finalize(state, 0);
      }
    });
  }
}

// One warp adds all the examples to a tile, in order.
__global__ void __launch_bounds__(kThreadsPerBlock, 2)
    fallback_grads_kernel(const __grid_constant__ MatrixTable table, FallbackSet fallback,
                          const double* factors) {
  for_each_fallback_example(fallback, [&](int64_t example) {
    const double factor = factors[example];
    for (int64_t index = get_global_warp_index(); factor != 0 && index < table.task_count;
         index += get_global_warp_count()) {
      const Tile tile = get_tile(table, index);
      const Column sums = compute_column(tile, example);
#pragma unroll
      for (int i = 0; i < kTile; ++i) {
        if (tile.top + i < tile.matrix.left.columns && tile.column < tile.matrix.right.columns) {
          tile.matrix.add_to_sum(tile.top + i, tile.column, factor * sums[i]);
        }
      }
    }
  });
}

}  // namespace

void add_fallback_norms(Workspace& workspace, const FallbackGrads& job, FallbackNorms norms) {
  MatrixTable::for_each_table(job.matrices, count_tiles, [&](const MatrixTable& table) {
    const int64_t used_slots = std::clamp<int64_t>(table.task_count, 1, norms.slots);
    const int64_t groups =
        std::clamp<int64_t>(count_resident_warps() / used_slots, 1, job.fallback.examples);
    launch_kernel("fallback_norms", workspace, ceil_div(groups * used_slots, kWarpsPerBlock),
                  fallback_norms_kernel, table, job.fallback, norms, used_slots, groups);
  });
}

void add_fallback_grads(Workspace& workspace, const FallbackGrads& job, const double* factors) {
  MatrixTable::for_each_table(job.matrices, count_tiles, [&](const MatrixTable& table) {
    launch_kernel("fallback_grads", workspace,
                  ceil_div(std::min(table.task_count, count_resident_warps()), kWarpsPerBlock),
                  fallback_grads_kernel, table, job.fallback, factors);
  });
}

}  // namespace torchlot::cuda
