#include "csrc/kernels/cpu/clip_simd.h"

#include <array>
#include <cmath>

#include "csrc/kernels/cpu/convert_simd.h"

namespace torchlot::cpu {
namespace {

constexpr int64_t kPrefetchBytes = 4096;
constexpr int64_t kBlockLength = 2048;

using Buffer = std::array<float, kBlockLength>;

// Compilers vectorize the widening of every type except float16.
template <typename T>
using LoadType = std::conditional_t<std::is_same_v<T, c10::Half>, float, T>;

// float16 values are widened into `buffer`. Other types are read in place.
template <typename T>
C10_ALWAYS_INLINE const LoadType<T>* load_block(const T* values, int64_t count, Buffer& buffer) {
  if constexpr (std::is_same_v<T, LoadType<T>>) {
    return values;
  } else {
    const Matrix matrix{.data = const_cast<T*>(values), .type = c10::CppTypeToScalarType<T>::value};
    read_range<kCompiledIsa>(matrix, {.first = 0, .stride = 1, .count = count}, buffer.data());
    return buffer.data();
  }
}

template <typename T, typename Transform>
C10_ALWAYS_INLINE double sum_squares(const T* values, int64_t count, Transform transform) {
  constexpr int64_t kLanes = 32;
  alignas(64) std::array<double, kLanes> sums{};
  alignas(64) Buffer buffer;
  double tail_sum = 0;
  for (int64_t begin = 0; begin < count; begin += kBlockLength) {
    const int64_t length = std::min(kBlockLength, count - begin);
    const LoadType<T>* block = load_block(values + begin, length, buffer);
    int64_t i = 0;
    for (; i + kLanes <= length; i += kLanes) {
      for (size_t byte = 0; byte < kLanes * sizeof(T); byte += 64) {
        __builtin_prefetch(reinterpret_cast<const char*>(values + begin + i) + kPrefetchBytes +
                           byte);
      }
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const double value = transform(block[i + lane]);
        sums[lane] += value * value;
      }
    }
    for (; i < length; ++i) {
      const double value = transform(block[i]);
      tail_sum += value * value;
    }
  }
#pragma GCC unroll 8
  for (int64_t half = kLanes / 2; half > 0; half /= 2) {
    for (int64_t lane = 0; lane < half; ++lane) {
      sums[lane] += sums[lane + half];
    }
  }
  return sums[0] + tail_sum;
}

// Adds a block of `count` rows to `sums` in one pass, which keeps `count` loads in flight.
template <size_t count, typename T>
C10_ALWAYS_INLINE void add_block(const T* values, int64_t row_stride, int64_t column_count,
                                 const WeightedRow* rows, PrefetchMode prefetch_mode,
                                 double* sums) {
  // A widened block has already been read in full, so prefetch the next one.
  constexpr int64_t kPrefetchAlongRow =
      std::is_same_v<T, LoadType<T>> ? 1024 / sizeof(T) : kBlockLength;
  const int64_t prefetch_distance =
      prefetch_mode == PrefetchMode::kLaterRows ? int64_t{count} * row_stride : kPrefetchAlongRow;
  alignas(64) std::array<Buffer, count> buffers;
  std::array<const LoadType<T>*, count> sources{};
  std::array<const T*, count> prefetch_addresses{};
  std::array<double, count> weights{};
  for (size_t k = 0; k < count; ++k) {
    sources[k] = load_block(values + (rows[k].row * row_stride), column_count, buffers[k]);
    prefetch_addresses[k] = values + (rows[k].row * row_stride) + prefetch_distance;
    weights[k] = rows[k].weight;
  }
  const auto add_columns = [&](int64_t first, int64_t length) {
#pragma omp simd
    for (int64_t i = 0; i < length; ++i) {
      double sum = sums[first + i];
#pragma GCC unroll 8
      for (size_t k = 0; k < count; ++k) {
        sum += weights[k] * static_cast<Widened<T>>(sources[k][first + i]);
      }
      sums[first + i] = sum;
    }
  };
  constexpr int64_t kCacheLineLength = 64 / sizeof(T);
  int64_t first = 0;
  for (; first + kCacheLineLength <= column_count; first += kCacheLineLength) {
    for (const T* address : prefetch_addresses) {
      if (prefetch_mode == PrefetchMode::kAlongRowsNonTemporal) {
        __builtin_prefetch(address + first, 0, 0);
      } else {
        __builtin_prefetch(address + first);
      }
    }
    add_columns(first, kCacheLineLength);
  }
  add_columns(first, column_count - first);
}

// Adds the rows in batches of `count`, and the remainder in smaller batches.
template <size_t count, typename T>
C10_ALWAYS_INLINE void add_row_batches(const T* values, int64_t row_stride, int64_t column_count,
                                       std::span<const WeightedRow> rows,
                                       PrefetchMode prefetch_mode, double* sums) {
  for (; rows.size() >= count; rows = rows.subspan(count)) {
    for (int64_t begin = 0; begin < column_count; begin += kBlockLength) {
      add_block<count>(values + begin, row_stride, std::min(kBlockLength, column_count - begin),
                       rows.data(), prefetch_mode, sums + begin);
    }
  }
  if constexpr (count > 1) {
    add_row_batches<count / 2>(values, row_stride, column_count, rows, prefetch_mode, sums);
  }
}

}  // namespace

template <Isa isa, typename T>
double compute_norm(const T* values, int64_t count) {
  const double sum = sum_squares(values, count, [](double value) { return value; });
  if constexpr (std::is_same_v<T, double>) {
    // Squares of doubles can overflow or underflow. Scaling by a power of two is exact.
    if (sum < 0x1p-900 || std::isinf(sum)) {
      const double scale = std::isinf(sum) ? 0x1p-600 : 0x1p600;
      const auto apply_scale = [scale](double value) { return value * scale; };
      return std::sqrt(sum_squares(values, count, apply_scale)) / scale;
    }
  }
  return std::sqrt(sum);
}

template <Isa isa, typename T>
void add_rows(const T* values, int64_t row_stride, int64_t column_count,
              std::span<const WeightedRow> rows, PrefetchMode prefetch_mode, double* sums) {
  add_row_batches<4>(values, row_stride, column_count, rows, prefetch_mode, sums);
}

#define TORCHLOT_INSTANTIATE(T)                                       \
  template double compute_norm<kCompiledIsa, T>(const T*, int64_t);   \
  template void add_rows<kCompiledIsa, T>(const T*, int64_t, int64_t, \
                                          std::span<const WeightedRow>, PrefetchMode, double*);
TORCHLOT_FOR_EACH_FLOAT(TORCHLOT_INSTANTIATE)

}  // namespace torchlot::cpu
