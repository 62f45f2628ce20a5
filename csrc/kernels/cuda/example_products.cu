// A block computes one tile of each example's product in turn, and then stores it, takes its norm
// or adds it to a weighted sum.
#include <cmath>

#include "csrc/kernels/cuda/collectives.cuh"
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/cuda/tiles.cuh"
#include "csrc/kernels/reducers.h"

namespace torchlot::cuda {
namespace {

constexpr int kTileRows = ExampleProducts::kTileRows;
constexpr int kTileColumns = ExampleProducts::kTileColumns;
constexpr int kWarpTile = 32;
constexpr int kColumnWarps = kTileColumns / kWarpTile;
static_assert(ExampleProducts::kNormsPerTile == kWarpsPerBlock);

using Product = Accumulators<kWarpTile, kWarpTile>;

// An element of a patch is at the sum of its position's Location and its column's.
struct alignas(16) Location {
  static constexpr int kOutside = -Patches::kMaxImageElements - 1;

  int offset;
  std::array<int, 3> coordinates;
};

constexpr int kStageBytes = (kTileRows + kTileColumns) * kTileDepthBytes;
constexpr int kStageCount = 2;
constexpr int kSharedBytes =
    (kStageCount * kStageBytes) + ((kTileRows + kTileColumns) * int{sizeof(Location)});

__device__ Location locate_column(const Patches& patches, int column) {
  if (column >= patches.count_columns()) {
    return {.coordinates = {0, 0, Location::kOutside}};
  }
  Location location{.offset = column % patches.channels * patches.channel_stride};
  int tap = column / patches.channels;
#pragma unroll
  for (int i = 2; i >= 0; --i) {
    const PatchAxis& axis = patches.axes[i];
    location.coordinates[i] = (tap % axis.kernel * axis.dilation) - axis.padding;
    location.offset += location.coordinates[i] * axis.input_stride;
    tap /= axis.kernel;
  }
  return location;
}

// Copies one operand's columns, for a tile's depth of positions. With `is_matrix`, it has one axis
// and one tap.
template <typename T, int extent, bool is_matrix>
struct PatchLoader {
  using Tile = SharedTile<T, extent, /*is_transposed=*/true>;
  static constexpr int kDepth = kTileDepth<T>;
  static constexpr int kWidth = kVectorWidth<T>;

  const Patches& patches;
  bool is_vectorized;
  const Location* columns;

  [[nodiscard]] __device__ Location locate_position(int position) const {
    if (is_matrix) {
      return {.offset = position * patches.axes[2].input_stride, .coordinates = {0, 0, position}};
    }
    Location location{};
    auto rest = static_cast<unsigned>(position);
#pragma unroll
    for (int i = 2; i >= 0; --i) {
      const PatchAxis& axis = patches.axes[i];
      const auto size = static_cast<unsigned>(axis.output);
      const unsigned quotient = i == 0 || rest < size ? 0 : rest / size;
      location.coordinates[i] = static_cast<int>(rest - (quotient * size)) * axis.stride;
      location.offset += location.coordinates[i] * axis.input_stride;
      rest = quotient;
    }
    return location;
  }

  [[nodiscard]] __device__ bool is_inside(const Location& position, const Location& column) const {
    bool result = true;
#pragma unroll
    for (int i = is_matrix ? 2 : 0; i < 3; ++i) {
      result &= static_cast<unsigned>(position.coordinates[i] + column.coordinates[i]) <
                static_cast<unsigned>(patches.axes[i].input);
    }
    return result;
  }

  __device__ void load(Tile tile, int64_t example, int64_t image, int first_position) const {
    const T* data = static_cast<const T*>(patches.data) + (example * patches.example_stride) +
                    (image * patches.image_stride);
    const int last_position = patches.count_positions() - 1;
    if (is_vectorized) {
      constexpr int kVectorsPerRow = extent / kWidth;
      const int index = get_thread_index() % kVectorsPerRow * kWidth;
      const Location column = columns[index];
#pragma unroll
      for (int first = 0; first < kDepth; first += kThreadsPerBlock / kVectorsPerRow) {
        const int depth = first + (get_thread_index() / kVectorsPerRow);
        const Location position = locate_position(std::min(first_position + depth, last_position));
        const bool is_read = first_position + depth <= last_position && is_inside(position, column);
        ptx::copy_vector_async(tile.get_address(index, depth),
                               data + (is_read ? position.offset + column.offset : 0),
                               is_read ? kVectorBytes : 0);
      }
      return;
    }
    // A lane for each position, which coalesces the loads of channels-first images.
    const int depth = get_thread_index() % kDepth;
    const Location position = locate_position(std::min(first_position + depth, last_position));
#pragma unroll 2
    for (int index = get_thread_index() / kDepth * kWidth; index < extent;
         index += kThreadsPerBlock / kDepth * kWidth) {
      Vector<T> vector{};
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const Location column = columns[index + i];
        if (first_position + depth <= last_position && is_inside(position, column)) {
          vector.values[i] = data[position.offset + column.offset];
        }
      }
      *reinterpret_cast<Vector<T>*>(tile.get_address(index, depth)) = vector;
    }
  }
};

// A task is one tile of one band of examples.
struct Schedule {
  int64_t bands;
  int64_t band_examples;
  float* sums;  // [bands, rows, columns]
  bool is_left_vectorized;
  bool is_right_vectorized;
};

struct Cursor {
  int64_t example;
  int64_t source_example;
  int64_t image;
  int first_position;
  int position;
};

__device__ Cursor find_example(const ExampleProducts& job, int64_t example, int64_t end) {
  while (job.sum != nullptr && example < end && job.factors[example] == 0) {
    ++example;
  }
  const int first_position = static_cast<int>(example % job.slice_count) * job.slice_length;
  return {.example = example,
          .source_example = example / job.slice_count,
          .first_position = first_position,
          .position = first_position};
}

// The whole warp must call this. Its first lane gets the result.
__device__ double compute_norm(const Product& product) {
  std::array<float, Product::kRows> rows{};
  Product::for_each_index(
      [&](int i, int j) { rows[i] += product.values[i][j] * product.values[i][j]; });
  // Conversions to double are slow, so they are for sums that may have overflowed or underflowed.
  // The factor covers the ten roundings of the others.
  Fields<double> squares{.a = ((rows[0] + rows[1]) + (rows[2] + rows[3])) * (1 + (10 * 0x1p-24))};
  if (squares.a <= 1e-28 || squares.a >= 1e38) {
    squares = {};
    Product::for_each_index([&](int i, int j) {
      squares = Norm<float>::combine(squares, Norm<float>::lift(product.values[i][j], 0));
    });
  }
  return std::sqrt(reduce_lanes(Norm<float>{}, squares).a);
}

// The part of a matrix that one warp computes.
struct WarpTile {
  int top;
  int left;
  int rows;  // of the whole matrix
  int columns;

  [[nodiscard]] __device__ bool has_entries() const { return top < rows && left < columns; }

  // Calls `body(entry of the matrix, value)`.
  template <typename Body>
  __device__ void for_each_entry(float* matrix, const Product& product, const Body& body) const {
    Product::for_each_index([&](int i, int j) {
      const int row = top + Product::get_row(i);
      const int column = left + Product::get_column(j);
      if (row < rows && column < columns) {
        body(matrix[(int64_t{row} * columns) + column], product.values[i][j]);
      }
    });
  }
};

__device__ void advance_cursor(Cursor& cursor, int position_count, const ExampleProducts& job,
                               int64_t end) {
  cursor.position += position_count;
  if (cursor.position >=
      std::min(cursor.first_position + job.slice_length, job.left.count_positions())) {
    cursor.position = cursor.first_position;
    if (++cursor.image == job.images_per_example) {
      cursor = find_example(job, cursor.example + 1, end);
    }
  }
}

// Adds the example's product to `sum`, stores it, or stores its norm.
__device__ void finish_example(const ExampleProducts& job, int64_t example, int64_t tile,
                               const WarpTile& warp_tile, const Product& product, Product& sum) {
  if (job.sum != nullptr) {
    const auto factor = SplitClipFactor<float>::create(job.factors[example]);
    Product::for_each_index(
        [&](int i, int j) { sum.values[i][j] += factor.apply(product.values[i][j]); });
  } else if (job.values != nullptr) {
    warp_tile.for_each_entry(job.values + (example * warp_tile.rows * warp_tile.columns), product,
                             [](float& entry, float value) { entry = value; });
  } else if (const double norm = warp_tile.has_entries() ? compute_norm(product) : 0;
             get_lane_index() == 0) {
    job.partial_norms[(((example * job.count_tiles()) + tile) * kWarpsPerBlock) +
                      get_warp_index()] = norm;
  }
}

template <typename T, bool uses_tensor_cores>
__device__ void run_task(const ExampleProducts& job, const Schedule& schedule, int64_t tile,
                         int64_t band) {
  const int64_t end = std::min((band + 1) * schedule.band_examples, job.examples);
  Cursor next = find_example(job, band * schedule.band_examples, end);
  if (next.example == end && schedule.bands == 1) {
    return;
  }
  const int rows = job.left.count_columns();
  const int columns = job.right.count_columns();
  const auto tiles_per_row = static_cast<int>(ceil_div(columns, kTileColumns));
  const int top = static_cast<int>(tile / tiles_per_row) * kTileRows;
  const int left = static_cast<int>(tile % tiles_per_row) * kTileColumns;
  const int warp_row = get_warp_index() / kColumnWarps * kWarpTile;
  const int warp_column = get_warp_index() % kColumnWarps * kWarpTile;
  const WarpTile warp_tile{
      .top = top + warp_row, .left = left + warp_column, .rows = rows, .columns = columns};

  std::byte* stages = get_dynamic_shared_memory();
  auto* locations = reinterpret_cast<Location*>(stages + (ptrdiff_t{kStageCount} * kStageBytes));
  __syncthreads();  // the previous task has finished with shared memory
  if (const int index = get_thread_index(); index < kTileRows) {
    locations[index] = locate_column(job.left, top + index);
  } else if (index < kTileRows + kTileColumns) {
    locations[index] = locate_column(job.right, left + index - kTileRows);
  }
  using LeftLoader = PatchLoader<T, kTileRows, /*is_matrix=*/true>;
  using RightLoader = PatchLoader<T, kTileColumns, /*is_matrix=*/false>;
  const LeftLoader left_loader{job.left, schedule.is_left_vectorized, locations};
  const RightLoader right_loader{job.right, schedule.is_right_vectorized, locations + kTileRows};
  const auto get_left_tile = [&](int stage) {
    return
        typename LeftLoader::Tile{reinterpret_cast<T*>(stages + (ptrdiff_t{stage} * kStageBytes))};
  };
  const auto get_right_tile = [&](int stage) {
    return typename RightLoader::Tile{get_left_tile(stage).values + (kTileRows * kTileDepth<T>)};
  };

  Product product{};
  Product sum{};
  // Each iteration loads one stage, and multiplies the stage of the previous iteration.
  int64_t example = -1;
  for (int stage = 0; example != end; stage ^= 1) {
    ptx::wait_for_copies<0>();
    __syncthreads();
    const int64_t loaded_example = next.example;
    if (next.example != end) {
      left_loader.load(get_left_tile(stage), next.source_example, next.image, next.position);
      right_loader.load(get_right_tile(stage), next.source_example, next.image, next.position);
      ptx::commit_copies();
      advance_cursor(next, kTileDepth<T>, job, end);
    }
    if (example >= 0 && warp_tile.has_entries()) {
      multiply_tiles<uses_tensor_cores>(product, get_left_tile(stage ^ 1), warp_row,
                                        get_right_tile(stage ^ 1), warp_column);
    }
    if (example >= 0 && example != loaded_example) {
      finish_example(job, example, tile, warp_tile, product, sum);
      product = {};
    }
    example = loaded_example;
  }
  if (job.sum != nullptr) {
    warp_tile.for_each_entry(
        schedule.sums + (band * rows * columns), sum,
        [&](float& entry, float value) { entry = schedule.bands == 1 ? entry + value : value; });
  }
}

// Consecutive blocks take the same examples, which they then share in the L2 cache.
template <typename T, bool uses_tensor_cores>
__global__ void __launch_bounds__(kThreadsPerBlock, 2)
    example_products_kernel(const __grid_constant__ ExampleProducts job,
                            const __grid_constant__ Schedule schedule) {
  const int64_t tiles = job.count_tiles();
  for (int64_t task = get_block_index(); task < tiles * schedule.bands; task += get_block_count()) {
    run_task<T, uses_tensor_cores>(job, schedule, task % tiles, task / tiles);
  }
}

__global__ void add_bands_kernel(const float* band_sums, int64_t bands, int64_t size, float* sum) {
  for (int64_t i = get_global_thread_index(); i < size; i += get_global_thread_count()) {
    const auto total = reduce_strided<8>(Sum<float>{}, 0, bands, 1, [&](int64_t band) {
      return Fields<double>{.a = band_sums[(band * size) + i]};
    });
    sum[i] += static_cast<float>(total.a);
  }
}

bool is_vectorizable(const Patches& patches, int64_t width) {
  int64_t lengths = patches.example_stride | patches.image_stride | patches.channels;
  for (const PatchAxis& axis : patches.axes) {
    lengths |= axis.input_stride;
  }
  return is_vector_aligned(patches.data) && patches.channel_stride == 1 && lengths % width == 0;
}

}  // namespace

bool has_bfloat16_tensor_cores() {
  return get_device_attribute(cudaDevAttrComputeCapabilityMajor) >= 8;
}

void compute_example_products(Workspace& workspace, const ExampleProducts& job) {
  using enum c10::ScalarType;
  const int64_t width = job.type == Float ? kVectorWidth<float> : kVectorWidth<c10::Half>;
  // Four waves of blocks limit both the idle time of the last and the size of the bands' sums.
  const int64_t max_bands = int64_t{8} * get_multiprocessor_count() / job.count_tiles();
  const int64_t band_examples = ceil_div(job.examples, std::max<int64_t>(max_bands, 1));
  const int64_t bands = ceil_div(job.examples, band_examples);
  const int64_t size = int64_t{job.left.count_columns()} * job.right.count_columns();
  const bool has_band_sums = job.sum != nullptr && bands > 1;
  const Schedule schedule{.bands = bands,
                          .band_examples = band_examples,
                          .sums = has_band_sums ? workspace.allocate<float>(bands * size) : job.sum,
                          .is_left_vectorized = is_vectorizable(job.left, width),
                          .is_right_vectorized = is_vectorizable(job.right, width)};
  const auto half_kernel = job.type == Half ? example_products_kernel<c10::Half, true>
                                            : example_products_kernel<c10::BFloat16, true>;
  const auto float_kernel = job.allows_tf32 ? example_products_kernel<float, true>
                                            : example_products_kernel<float, false>;
  const auto kernel = job.type == Float ? float_kernel : half_kernel;
  launch_kernel("example_products", workspace,
                {.blocks = job.count_tiles() * bands, .shared_bytes = kSharedBytes}, kernel, job,
                schedule);
  if (has_band_sums) {
    launch_kernel("add_bands", workspace, ceil_div(size, kThreadsPerBlock), add_bands_kernel,
                  schedule.sums, bands, size, job.sum);
  }
}

}  // namespace torchlot::cuda
