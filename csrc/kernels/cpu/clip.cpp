#include <algorithm>
#include <array>
#include <functional>
#include <ranges>
#include <vector>

#include "csrc/kernels/clip_math.h"
#include "csrc/kernels/cpu/chunks.h"
#include "csrc/kernels/cpu/clip_simd.h"
#include "csrc/kernels/cpu/kernels.h"

namespace torchlot::cpu {
namespace {

// Long rows are split for their norms, so that a few rows still occupy every thread.
constexpr int64_t kNormChunkLength = int64_t{1} << 18;

// The sums of a short chunk fit the L1 cache. A long chunk sustains streaming reads.
constexpr int64_t kShortChunkLength = 2048;
constexpr int64_t kLongChunkLength = 16'384;
// The size of the rows that stay in the last-level cache, with their sums, between two reads.
constexpr int64_t kGroupBytes = int64_t{8} << 20;

int64_t count_columns(const ExampleBatch& examples) {
  return std::ranges::fold_left(examples.arrays | std::views::transform(&RowMatrix::column_count),
                                int64_t{0}, std::plus{});
}

int64_t count_row_bytes(const ExampleBatch& examples) {
  int64_t bytes = 0;
  for (const RowMatrix& array : examples.arrays) {
    bytes += array.column_count *
             std::visit([](const auto* values) { return int64_t{sizeof(*values)}; }, array.values);
  }
  return bytes;
}

std::vector<Chunk> split_rows(const ExampleBatch& examples, int64_t chunk_length) {
  std::vector<Chunk> chunks;
  for (const auto [index, array] : std::views::enumerate(examples.arrays)) {
    append_chunks(chunks, index, array.column_count, chunk_length);
  }
  return chunks;
}

template <typename T>
double compute_array_norm(const T* values, int64_t count) {
  return dispatch_isa([&](auto isa) { return compute_norm<isa()>(values, count); });
}

double compute_chunk_norm(const ExampleBatch& examples, const Chunk& chunk, int64_t row) {
  if (examples.mask != nullptr && !examples.mask[row]) {
    return 0;
  }
  const RowMatrix& array = examples.arrays[chunk.array_index];
  const int64_t offset = (row * array.row_stride) + chunk.begin;
  return std::visit(
      [&](const auto* values) { return compute_array_norm(values + offset, chunk.length); },
      array.values);
}

void accumulate_chunk(const ExampleBatch& examples, const Chunk& chunk,
                      std::span<const WeightedRow> rows, PrefetchMode prefetch_mode, double* sums) {
  const RowMatrix& array = examples.arrays[chunk.array_index];
  const auto add = [&](const auto* values) {
    dispatch_isa([&](auto isa) {
      add_rows<isa()>(values + chunk.begin, array.row_stride, chunk.length, rows, prefetch_mode,
                      sums);
    });
  };
  std::visit(add, array.values);
}

void store_chunk(const ExampleBatch& examples, const Chunk& chunk, const double* sums) {
  const RowMatrix& array = examples.arrays[chunk.array_index];
  const auto store = [&]<typename T>(const T*) {
    std::copy_n(sums, chunk.length, static_cast<Widened<T>*>(array.sum) + chunk.begin);
  };
  std::visit(store, array.values);
}

// Appends `row` unless its clip factor is zero.
void append_clipped_row(std::vector<WeightedRow>& rows, int64_t row,
                        std::span<const double> chunk_norms, ClipLimit limit) {
  const double norm = chunk_norms.size() == 1
                          ? chunk_norms.front()
                          : compute_array_norm(chunk_norms.data(), std::ssize(chunk_norms));
  if (const double weight = compute_masked_clip_factor(norm, limit.max_norm, limit.epsilon);
      weight != 0) {
    rows.push_back({.row = row, .weight = weight});
  }
}

// Adds rows [first_row, end) to `sums` in small batches, so that each row is still cached after
// computing its norm.
void add_clipped_band(const ExampleBatch& examples, ClipLimit limit, int64_t first_row, int64_t end,
                      double* sums) {
  const std::vector<Chunk> norm_chunks = split_rows(examples, kNormChunkLength);
  const std::vector<Chunk> sum_chunks = split_rows(examples, kShortChunkLength);
  const size_t row_batch_size = count_columns(examples) < 1024 ? 16 : 4;
  std::vector<double> chunk_norms(norm_chunks.size());
  std::vector<WeightedRow> rows;
  for (int64_t row = first_row; row < end; ++row) {
    std::ranges::transform(norm_chunks, chunk_norms.begin(), [&](const Chunk& chunk) {
      return compute_chunk_norm(examples, chunk, row);
    });
    append_clipped_row(rows, row, chunk_norms, limit);
    if (rows.size() == row_batch_size || row + 1 == end) {
      for (const Chunk& chunk : sum_chunks) {
        accumulate_chunk(examples, chunk, rows, PrefetchMode::kLaterRows, sums + chunk.flat_offset);
      }
      rows.clear();
    }
  }
}

// One pass over memory. The rows are partitioned into bands, each with its own partial sums.
void clip_in_bands(Workspace& workspace, const ExampleBatch& examples, ClipLimit limit,
                   int64_t band_count) {
  const int64_t column_count = count_columns(examples);
  const int64_t stride = ceil_div(column_count, 8) * 8;  // no two bands share a cache line
  auto* sums = workspace.allocate<double>(band_count * stride);
  at::parallel_for(0, band_count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t band = begin; band < end; ++band) {
      std::fill_n(sums + (band * stride), column_count, 0.0);
      add_clipped_band(examples, limit, band * examples.example_count / band_count,
                       (band + 1) * examples.example_count / band_count, sums + (band * stride));
    }
  });
  at::parallel_for(0, column_count, kGrainSize / band_count, [&](int64_t begin, int64_t end) {
    for (int64_t band = 1; band < band_count; ++band) {
      std::transform(sums + begin, sums + end, sums + (band * stride) + begin, sums + begin,
                     std::plus{});
    }
  });
  for (const Chunk& chunk : split_rows(examples, column_count)) {
    store_chunk(examples, chunk, sums + chunk.flat_offset);
  }
}

// One pass over memory, for longer rows. A group of rows is still cached from its norms when it is
// accumulated, and each thread processes a fixed range of columns.
void clip_in_groups(Workspace& workspace, const ExampleBatch& examples, ClipLimit limit,
                    std::span<const Chunk> chunks, int64_t group_size) {
  const int64_t chunks_per_row = std::ssize(chunks);
  auto* sums = workspace.allocate<double>(get_total_length(chunks));
  auto* chunk_norms = workspace.allocate<double>(group_size * chunks_per_row);
  std::vector<WeightedRow> rows;
  // Each iteration accumulates one group and computes the next one's norms, with a single barrier.
  for (int64_t first_row = 0; first_row < examples.example_count + group_size;
       first_row += group_size) {
    const int64_t count = std::min(group_size, examples.example_count - first_row);
    parallel_for_chunks(chunks, kLongChunkLength, [&](std::span<const Chunk> local_chunks) {
      for (const Chunk& chunk : local_chunks) {
        if (first_row == 0) {
          std::fill_n(sums + chunk.flat_offset, chunk.length, 0.0);
        }
        accumulate_chunk(examples, chunk, rows, PrefetchMode::kAlongRowsNonTemporal,
                         sums + chunk.flat_offset);
        if (first_row >= examples.example_count) {
          store_chunk(examples, chunk, sums + chunk.flat_offset);
        }
      }
      for (int64_t i = 0; i < count; ++i) {
        for (const Chunk& chunk : local_chunks) {
          chunk_norms[(i * chunks_per_row) + (&chunk - chunks.data())] =
              compute_chunk_norm(examples, chunk, first_row + i);
        }
      }
    });
    rows.clear();
    for (int64_t i = 0; i < count; ++i) {
      append_clipped_row(rows, first_row + i, {chunk_norms + (i * chunks_per_row), chunks.size()},
                         limit);
    }
  }
}

void compute_norms(Workspace& workspace, const ExampleBatch& examples,
                   std::span<const Chunk> chunks, double* norms) {
  const int64_t chunks_per_row = std::ssize(chunks);
  double* chunk_norms = chunks_per_row == 1
                            ? norms
                            : workspace.allocate<double>(examples.example_count * chunks_per_row);
  const int64_t grain_size = ceil_div(kGrainSize * chunks_per_row, get_total_length(chunks) + 1);
  at::parallel_for(
      0, examples.example_count * chunks_per_row, grain_size, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          chunk_norms[task] =
              compute_chunk_norm(examples, chunks[task % chunks_per_row], task / chunks_per_row);
        }
      });
  for (int64_t row = 0; chunks_per_row != 1 && row < examples.example_count; ++row) {
    norms[row] = compute_array_norm(chunk_norms + (row * chunks_per_row), chunks_per_row);
  }
}

}  // namespace

void compute_row_norms(Workspace& workspace, const ExampleBatch& examples, double* norms) {
  compute_norms(workspace, examples, split_rows(examples, kNormChunkLength), norms);
}

void compute_weighted_row_sums(Workspace&, const ExampleBatch& examples, const double* weights) {
  std::vector<WeightedRow> rows;
  for (int64_t row = 0; row < examples.example_count; ++row) {
    if (weights[row] != 0) {
      rows.push_back({.row = row, .weight = weights[row]});
    }
  }
  // Each column is summed by one thread in row order, regardless of the chunk boundaries.
  const int64_t columns_per_thread = ceil_div(count_columns(examples), at::get_num_threads());
  // Chunks grow only once each thread has 16 of them, which keeps the load balanced.
  const int64_t max_chunk_length =
      std::clamp(columns_per_thread / 16 / kShortChunkLength * kShortChunkLength, kShortChunkLength,
                 kLongChunkLength);
  const std::vector<Chunk> chunks =
      split_rows(examples, std::clamp<int64_t>(columns_per_thread, 64, max_chunk_length));
  parallel_for_each_chunk(
      chunks, ceil_div(kGrainSize, std::ssize(rows) + 1), [&](const Chunk& chunk) {
        alignas(64) std::array<double, kLongChunkLength> sums;
        std::fill_n(sums.begin(), chunk.length, 0.0);
        accumulate_chunk(
            examples, chunk, rows,
            chunk.length > kShortChunkLength ? PrefetchMode::kAlongRows : PrefetchMode::kLaterRows,
            sums.data());
        store_chunk(examples, chunk, sums.data());
      });
}

void compute_clipped_row_sums(Workspace& workspace, const ExampleBatch& examples, ClipLimit limit) {
  // Bands are faster if each has many rows, and a few rows fit a core's cache with the band's sums.
  const int64_t column_count = count_columns(examples);
  const int64_t band_count =
      std::min({examples.example_count / 32, examples.example_count * column_count / kGrainSize,
                (int64_t{1} << 19) / (column_count + 1), int64_t{64}});
  if (band_count >= 4) {
    clip_in_bands(workspace, examples, limit, band_count & ~1);
    return;
  }
  // Groups are faster if the input exceeds the cache and a row has work for every thread. The
  // result is bitwise identical to that of two full passes.
  const std::vector<Chunk> chunks = split_rows(examples, kLongChunkLength);
  const int64_t group_size = kGroupBytes / std::max<int64_t>(count_row_bytes(examples), 1);
  if (group_size >= 2 && examples.example_count > 8 * group_size &&
      column_count >= 2 * kLongChunkLength * at::get_num_threads()) {
    clip_in_groups(workspace, examples, limit, chunks, group_size);
    return;
  }
  auto* weights = workspace.allocate<double>(examples.example_count);
  compute_norms(workspace, examples, chunks, weights);
  for (int64_t row = 0; row < examples.example_count; ++row) {
    weights[row] = compute_masked_clip_factor(weights[row], limit.max_norm, limit.epsilon);
  }
  compute_weighted_row_sums(workspace, examples, weights);
}

}  // namespace torchlot::cpu
