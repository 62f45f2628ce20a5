// Norms from Gram matrices that stay in registers: one triangle, for many parameters in one launch.
#include <algorithm>
#include <bit>
#include <vector>

#include "csrc/kernels/cuda/collectives.cuh"
#include "csrc/kernels/cuda/job_table.cuh"
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/cuda/tiles.cuh"

namespace torchlot::cuda {
namespace {

// A block computes one square tile of both Gram matrices. Short examples share a tile.
constexpr int kTile = 128;
constexpr int kWarpRows = 64;
constexpr int kWarpColumns = 32;
constexpr int kColumnWarps = kTile / kWarpColumns;
constexpr int kVectorsPerRow = kTileDepthBytes / kVectorBytes;
constexpr int kRowsPerPass = kThreadsPerBlock / kVectorsPerRow;
constexpr int kPasses = kTile / kRowsPerPass;

template <typename Element>
using Tile = SharedTile<Element, kTile, /*is_transposed=*/false>;
using Gram = Accumulators<kWarpRows, kWarpColumns>;

constexpr int kTileBytes = kTile * kTileDepthBytes;
constexpr int kStageBytes = 2 * kTileBytes;
constexpr int kMaxStages = 4;

// The bits of |l_t|^2 and |r_t|^2. Their sign bits are clear, so no result equals kPending.
using Diagonal = unsigned long long;
constexpr Diagonal kPending = ~Diagonal{0};

struct GramJob {
  FactorPair pair;
  int64_t first_slot;
  int64_t first_diagonal;

  [[nodiscard]] constexpr int64_t count_diagonal_tiles() const {
    return ceil_div(pair.left.rows, kTile);
  }
  [[nodiscard]] constexpr int64_t count_tiles() const {
    return count_diagonal_tiles() * (count_diagonal_tiles() + 1) / 2;
  }
  [[nodiscard]] constexpr int count_examples_per_tile() const {
    return pair.left.rows > kTile ? 1 : kTile / static_cast<int>(pair.left.rows);
  }
};

using GramTable = JobTable<GramJob, 64>;

struct GramBuffers {
  int64_t examples;
  int64_t slots;
  NormParts* parts;     // [examples, slots], one slot for each tile
  Diagonal* diagonals;  // for each job of several tiles, [examples, rows]; initially kPending
};

// Reuses the stages' memory. Index 0 is the tile's rows, and index 1 its columns.
struct Epilogue {
  std::array<std::array<RowNorms, kTile>, 2> norms;
  std::array<std::array<int, kTile>, 2> examples;
  std::array<std::array<NormParts, kColumnWarps>, kTile> row_parts;
};
static_assert(sizeof(Epilogue) <= kStageBytes);

// One side of a tile: consecutive rows of one example, or all the rows of several.
struct RowRange {
  int64_t first_example;
  int64_t first_row;
  int rows_per_example;
  int size;
};

struct GramTask {
  int64_t tile;
  std::array<RowRange, 2> sides;
  bool is_diagonal;
};

// An example's diagonal tiles come first, since the others wait for them.
__device__ GramTask get_task(const GramJob& job, int64_t task, int64_t examples) {
  const int64_t tile = task % job.count_tiles();
  int64_t row_block = tile;
  int64_t column_block = tile;
  if (tile >= job.count_diagonal_tiles()) {
    column_block -= job.count_diagonal_tiles();
    for (row_block = 1; column_block >= row_block; ++row_block) {
      column_block -= row_block;
    }
  }
  const int64_t first_example = task / job.count_tiles() * job.count_examples_per_tile();
  const auto example_count =
      static_cast<int>(std::min<int64_t>(examples - first_example, job.count_examples_per_tile()));
  const auto get_range = [&](int64_t block) {
    const auto rows =
        static_cast<int>(std::min(job.pair.left.rows - (block * kTile), int64_t{kTile}));
    return RowRange{.first_example = first_example,
                    .first_row = block * kTile,
                    .rows_per_example = rows,
                    .size = rows * example_count};
  };
  return {.tile = tile,
          .sides = {get_range(row_block), get_range(column_block)},
          .is_diagonal = row_block == column_block};
}

// Copies one thread's vectors of a RowRange into shared memory.
template <typename Element>
class RowLoader {
  static constexpr int kWidth = kVectorWidth<Element>;

 public:
  __device__ RowLoader(const Factor& factor, const RowRange& range)
      : columns_(static_cast<int>(factor.columns)),
        size_(range.size),
        is_aligned_(is_vector_aligned(factor.data) &&
                    (factor.row_stride | factor.example_stride) % kWidth == 0) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int index = std::min(get_index(pass), range.size - 1);
      rows_[pass] = static_cast<const Element*>(factor.data) +
                    factor.get_offset(range.first_example + (index / range.rows_per_example),
                                      range.first_row + (index % range.rows_per_example), 0);
    }
  }

  // Rows past the range keep stale values, whose products are never used.
  __device__ void load(Tile<Element> tile, int first_column) const {
    const int depth = get_thread_index() % kVectorsPerRow * kWidth;
    const int count = std::clamp(columns_ - first_column - depth, 0, int{kWidth});
    const int column = count > 0 ? first_column + depth : 0;
    if (is_aligned_) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (get_index(pass) < size_) {
          ptx::copy_vector_async(tile.get_address(get_index(pass), depth), rows_[pass] + column,
                                 count * static_cast<int>(sizeof(Element)));
        }
      }
      return;
    }
    std::array<Vector<Element>, kPasses> vectors{};
#pragma unroll
    for (int i = 0; i < kPasses * kWidth; ++i) {
      if (i % kWidth < count) {
        vectors[i / kWidth].values[i % kWidth] = rows_[i / kWidth][column + (i % kWidth)];
      }
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      *reinterpret_cast<Vector<Element>*>(tile.get_address(get_index(pass), depth)) = vectors[pass];
    }
  }

 private:
  static __device__ int get_index(int pass) {
    return (pass * kRowsPerPass) + (get_thread_index() / kVectorsPerRow);
  }

  std::array<const Element*, kPasses> rows_;
  int columns_;
  int size_;
  bool is_aligned_;
};

__device__ int get_warp_row() { return get_warp_index() / kColumnWarps * kWarpRows; }
__device__ int get_warp_column() { return get_warp_index() % kColumnWarps * kWarpColumns; }

// The whole block must call this. Shared memory is free before and after it.
template <typename Element>
__device__ void compute_gram(Gram& gram, const Factor& factor, const GramTask& task,
                             int stage_count) {
  constexpr int kDepth = kTileDepth<Element>;
  const RowLoader<Element> rows(factor, task.sides[0]);
  const RowLoader<Element> columns(factor, task.sides[1]);
  const auto get_tile = [&](int step, int side) {
    const int offset = ((step & (stage_count - 1)) * kStageBytes) + (side * kTileBytes);
    return Tile<Element>{reinterpret_cast<Element*>(get_dynamic_shared_memory() + offset)};
  };
  const auto step_count = static_cast<int>(ceil_div(factor.columns, kDepth));
  const bool has_entries =
      get_warp_row() < task.sides[0].size && get_warp_column() < task.sides[1].size;
  gram = {};
  Gram chunk{};
  for (int step = 1 - stage_count; step < step_count; ++step) {
    stage_count == kMaxStages ? ptx::wait_for_copies<kMaxStages - 2>() : ptx::wait_for_copies<0>();
    __syncthreads();
    if (const int next = step + stage_count - 1; next < step_count) {
      rows.load(get_tile(next, 0), next * kDepth);
      if (!task.is_diagonal) {
        columns.load(get_tile(next, 1), next * kDepth);
      }
    }
    ptx::commit_copies();
    if (step >= 0 && has_entries) {
      // Tensor cores would round float32. Its sums are shorter, as count_roundings assumes.
      constexpr bool kIsFloat = std::is_same_v<Element, float>;
      Gram stage{};
      multiply_tiles</*uses_tensor_cores=*/!kIsFloat>(
          kIsFloat ? stage : chunk, get_tile(step, 0), get_warp_row(),
          get_tile(step, task.is_diagonal ? 0 : 1), get_warp_column());
      if constexpr (kIsFloat) {
        chunk.add(stage);
      }
      if ((step + 1) % (Grams::kChunk / kDepth) == 0 || step + 1 == step_count) {
        gram.add(chunk);
        chunk = {};
      }
    }
  }
  __syncthreads();
}

// A diagonal tile has its rows' norms, and publishes them. The other tiles wait for those, which
// cannot deadlock, since tasks start in order.
__device__ void gather_row_norms(Epilogue& shared, const Gram& left, const Gram& right,
                                 const GramTask& task, volatile Diagonal* diagonals) {
  auto* squares = reinterpret_cast<Vector<float, 2>*>(shared.row_parts.data());
  if (task.is_diagonal) {
    Gram::for_each_index([&](int i, int j) {
      const int row = get_warp_row() + Gram::get_row(i);
      if (row == get_warp_column() + Gram::get_column(j)) {
        squares[row] = {{std::abs(left.values[i][j]), std::abs(right.values[i][j])}};
      }
    });
    __syncthreads();
  }
  const int side = get_thread_index() / kTile;
  const int index = get_thread_index() % kTile;
  const RowRange range = side == 0 ? task.sides[0] : task.sides[1];
  Diagonal bits = 0;
  if (index < range.size && task.is_diagonal) {
    bits = std::bit_cast<Diagonal>(squares[index]);
    if (diagonals != nullptr && side == 0) {
      diagonals[range.first_row + index] = bits;
    }
  } else if (index < range.size) {
    while ((bits = diagonals[range.first_row + index]) == kPending) {
    }
  }
  const auto [left_square, right_square] = std::bit_cast<std::array<float, 2>>(bits);
  shared.norms[side][index] = {.left = std::sqrt(double{left_square}),
                               .right = std::sqrt(double{right_square})};
  shared.examples[side][index] = index < range.size ? index / range.rows_per_example : -1 - side;
  __syncthreads();
}

__device__ void sum_rows(Epilogue& shared, const Gram& left, const Gram& right,
                         const GramBounds& bounds) {
#pragma unroll
  for (int i = 0; i < Gram::kRows; ++i) {
    const int row = get_warp_row() + Gram::get_row(i);
    GramColumn sums;
#pragma unroll
    for (int j = 0; j < Gram::kColumns; ++j) {
      const int column = get_warp_column() + Gram::get_column(j);
      if (shared.examples[0][row] == shared.examples[1][column]) {
        sums.add(left.values[i][j], right.values[i][j], shared.norms[1][column]);
      }
    }
    NormParts parts{};
    sums.add_to(parts, shared.norms[0][row], bounds);
    parts = reduce_lanes(NormParts{}, parts, 4);
    if (get_lane_index() % 4 == 0) {
      shared.row_parts[row][get_warp_index() % kColumnWarps] = parts;
    }
  }
  __syncthreads();
}

// A warp for each example of the tile.
__device__ void store_parts(const Epilogue& shared, const GramTask& task, int64_t slot,
                            const GramBuffers& buffers) {
  const RowRange& range = task.sides[0];
  const int rows = range.rows_per_example;
  for (int index = get_warp_index(); index * rows < range.size; index += kWarpsPerBlock) {
    NormParts parts{};
    for (int i = get_lane_index(); i < rows * kColumnWarps; i += kWarpSize) {
      parts = NormParts::combine(
          parts, shared.row_parts[(index * rows) + (i / kColumnWarps)][i % kColumnWarps]);
    }
    parts = reduce_lanes(NormParts{}, parts);
    if (get_lane_index() == 0) {
      // A tile below the diagonal also stands for its transpose.
      buffers.parts[((range.first_example + index) * buffers.slots) + slot] =
          task.is_diagonal ? parts : NormParts::combine(parts, parts);
    }
  }
}

// `last_task` starts at -1. Blocks take the tasks in order, which also balances their unequal sizes
// and keeps an example's factors in the L2 cache.
template <typename Element>
__global__ void __launch_bounds__(kThreadsPerBlock, 1)
    fused_gram_kernel(const __grid_constant__ GramTable table, GramBuffers buffers,
                      unsigned long long* last_task, int stage_count) {
  auto& shared = *reinterpret_cast<Epilogue*>(get_dynamic_shared_memory());
  auto& next_task = *reinterpret_cast<int64_t*>(get_dynamic_shared_memory() + kStageBytes);
  while (true) {
    if (get_thread_index() == 0) {
      next_task = static_cast<int64_t>(atomicAdd(last_task, 1ULL) + 1);
    }
    __syncthreads();
    const int64_t task_index = next_task;
    if (task_index >= table.task_count) {
      return;
    }
    const int job_index = table.find_job(task_index);
    const GramJob& job = table.jobs[job_index];
    const GramTask task =
        get_task(job, task_index - table.first_tasks[job_index], buffers.examples);
    Gram left;
    Gram right;
    compute_gram<Element>(left, job.pair.left, task, stage_count);
    compute_gram<Element>(right, job.pair.right, task, stage_count);
    Diagonal* diagonals =
        buffers.diagonals + job.first_diagonal + (task.sides[0].first_example * job.pair.left.rows);
    gather_row_norms(shared, left, right, task, job.count_tiles() > 1 ? diagonals : nullptr);
    sum_rows(shared, left, right, job.pair.bounds);
    store_parts(shared, task, job.first_slot + task.tile, buffers);
  }
}

// A warp for each example.
__global__ void add_slots_kernel(GramBuffers buffers, NormParts* totals) {
  for (int64_t example = get_global_warp_index(); example < buffers.examples;
       example += get_global_warp_count()) {
    NormParts parts{};
    for (int64_t slot = get_lane_index(); slot < buffers.slots; slot += kWarpSize) {
      parts = NormParts::combine(parts, buffers.parts[(example * buffers.slots) + slot]);
    }
    parts = reduce_lanes(NormParts{}, parts);
    if (get_lane_index() == 0) {
      totals[example] = NormParts::combine(totals[example], parts);
    }
  }
}

}  // namespace

void add_fused_gram_norms(Workspace& workspace, const FusedGramNorms& args) {
  static_assert(FusedGramNorms::kFloatSumLength == kTileDepth<float>);
  GramBuffers buffers{.examples = args.examples};
  std::vector<GramJob> jobs;
  int64_t diagonal_count = 0;
  for (const FactorPair& pair : args.pairs) {
    const GramJob& job = jobs.emplace_back(
        GramJob{.pair = pair, .first_slot = buffers.slots, .first_diagonal = diagonal_count});
    buffers.slots += job.count_tiles();
    diagonal_count += job.count_tiles() > 1 ? args.examples * pair.left.rows : 0;
  }
  // The longest tasks start first.
  std::ranges::stable_sort(jobs, std::greater(), [](const GramJob& job) {
    return job.pair.left.columns + job.pair.right.columns;
  });
  // The tables' task counters follow the diagonals, and also start with every bit set.
  const int64_t word_count = diagonal_count + std::ssize(jobs);
  buffers.parts = workspace.allocate<NormParts>(args.examples * buffers.slots);
  buffers.diagonals = workspace.allocate<Diagonal>(word_count);
  check_cuda(cudaMemsetAsync(buffers.diagonals, 0xff, word_count * sizeof(Diagonal),
                             static_cast<cudaStream_t>(workspace.get_stream())),
             "cudaMemsetAsync");
  Diagonal* last_task = buffers.diagonals + diagonal_count;
  const int stage_count = get_max_shared_bytes() >= kMaxStages * kStageBytes ? kMaxStages : 2;
  const auto kernel = args.pairs.front().left.type == c10::ScalarType::Float
                          ? fused_gram_kernel<float>
                          : fused_gram_kernel<c10::BFloat16>;
  const auto count_tasks = [&](const GramJob& job) {
    return ceil_div(args.examples, job.count_examples_per_tile()) * job.count_tiles();
  };
  GramTable::for_each_table(jobs, count_tasks, [&](const GramTable& table) {
    launch_kernel("fused_gram", workspace,
                  {.blocks = std::min<int64_t>(table.task_count, get_multiprocessor_count()),
                   .shared_bytes = stage_count * kStageBytes},
                  kernel, table, buffers, last_task++, stage_count);
  });
  launch_kernel("add_slots", workspace, ceil_div(args.examples, kWarpsPerBlock), add_slots_kernel,
                buffers, args.totals);
}

}  // namespace torchlot::cuda
