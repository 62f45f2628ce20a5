#include <algorithm>
#include <vector>

#include "csrc/kernels/cpu/kernels.h"
#include "csrc/kernels/cpu/segment_simd.h"
#include "csrc/random/keys.h"
#include "tests/cpp/catch.h"
#include "tests/cpp/kernels/heap_workspace.h"

namespace torchlot::cpu {
namespace {

template <typename T>
Matrix view_as_matrix(std::vector<T>& values, int64_t column_count) {
  return {.data = values.data(),
          .type = c10::CppTypeToScalarType<T>::value,
          .row_stride = column_count,
          .column_stride = 1};
}

// Uses small integers in buffers of the exact size: the kernels load full vectors, and must not
// read out of bounds.
template <typename T>
void check_segments(int64_t column_count, int64_t max_length, UniformIntegers& random) {
  std::vector<int32_t> offsets(2 + (12'000 / (column_count * max_length)));
  for (size_t i = 1; i < offsets.size(); ++i) {
    offsets[i] = offsets[i - 1] + static_cast<int32_t>(random.sample_below(max_length + 1));
  }
  const int64_t count = std::ssize(offsets) - 1;
  const Segments segments{.offsets = offsets.data(),
                          .is_int64 = false,
                          .stride = 1,
                          .count = count,
                          .row_count = offsets.back(),
                          .column_count = column_count};
  std::vector<T> data(segments.row_count * column_count);
  std::ranges::generate(data,
                        [&] { return static_cast<T>(static_cast<float>(random.sample_below(9))); });

  std::vector<float> sums(count * column_count);
  std::vector<float> maxima(sums.size());
  std::vector<float> expected_sum_grad(data.size());
  const auto for_each_element = [&](const auto& body) {
    for (int64_t output_index = 0; output_index < count * column_count; ++output_index) {
      for (int64_t row = offsets[output_index / column_count];
           row < offsets[(output_index / column_count) + 1]; ++row) {
        body(output_index, (row * column_count) + (output_index % column_count));
      }
    }
  };
  for_each_element([&](int64_t output_index, int64_t i) {
    sums[output_index] += static_cast<float>(data[i]);
    maxima[output_index] = std::max(maxima[output_index], static_cast<float>(data[i]));
  });
  for_each_element(
      [&](int64_t output_index, int64_t i) { expected_sum_grad[i] = sums[output_index]; });
  std::vector<float> ties(sums.size());
  std::vector<float> is_maximum(data.size());
  for_each_element([&](int64_t output_index, int64_t i) {
    is_maximum[i] = static_cast<float>(data[i]) == maxima[output_index] ? 1 : 0;
    ties[output_index] += is_maximum[i];
  });

  HeapWorkspace workspace;
  for (const Reduction reduction : {Reduction::kSum, Reduction::kMax}) {
    std::vector<float> actual(sums.size(), -1);
    segment_reduce(workspace, {.reduction = reduction,
                               .segments = segments,
                               .data = view_as_matrix(data, column_count),
                               .output = view_as_matrix(actual, column_count)});
    REQUIRE(actual == (reduction == Reduction::kSum ? sums : maxima));
  }
  std::vector<float> data_grad(data.size(), -1);
  segment_grad(workspace, {.reduction = Reduction::kSum,
                           .segments = segments,
                           .result_grad = view_as_matrix(sums, column_count),
                           .data_grad = view_as_matrix(data_grad, column_count)});
  REQUIRE(data_grad == expected_sum_grad);

  if constexpr (!std::is_integral_v<T>) {
    std::vector<float> actual(sums.size(), -1);
    std::vector<float> extra(sums.size(), -1);
    segment_reduce(workspace, {.reduction = Reduction::kMax,
                               .segments = segments,
                               .data = view_as_matrix(data, column_count),
                               .output = view_as_matrix(actual, column_count),
                               .extra = view_as_matrix(extra, column_count)});
    REQUIRE(actual == maxima);
    REQUIRE(extra == ties);
    // A gradient of one for each tie.
    segment_grad(workspace, {.reduction = Reduction::kMax,
                             .segments = segments,
                             .data = view_as_matrix(data, column_count),
                             .result = view_as_matrix(actual, column_count),
                             .extra = view_as_matrix(extra, column_count),
                             .result_grad = view_as_matrix(ties, column_count),
                             .data_grad = view_as_matrix(data_grad, column_count)});
    REQUIRE(data_grad == is_maximum);
  }
}

TEST_CASE("segment reductions and their gradients are exact at every width and length") {
  UniformIntegers random(Key{7}, 0);
  for (const int64_t column_count : {1, 2, 3, 5, 8, 15, 16, 49, 1025}) {
    for (const int64_t max_length : {2, 40, 12'000}) {
      const int64_t capped_length = std::min(max_length, 200'000 / column_count);
      check_segments<float>(column_count, capped_length, random);
      check_segments<c10::BFloat16>(column_count, capped_length, random);
      check_segments<uint8_t>(column_count, capped_length, random);
    }
  }
}

TEST_CASE("a broadcast row, with stride zero, is not read out of bounds") {
  // The second tile has one row.
  std::vector<float> one{1};
  Matrix data = view_as_matrix(one, 1);
  data.row_stride = 0;
  const std::vector<int64_t> offsets{0, kMaxTileLength + 1};
  std::vector<float> sum{0};
  HeapWorkspace workspace;
  segment_reduce(workspace, {.reduction = Reduction::kSum,
                             .segments = {.offsets = offsets.data(),
                                          .is_int64 = true,
                                          .stride = 1,
                                          .count = 1,
                                          .row_count = 2 * kMaxTileLength,
                                          .column_count = 1},
                             .data = data,
                             .output = view_as_matrix(sum, 1)});
  REQUIRE(sum[0] == kMaxTileLength + 1);
}

}  // namespace
}  // namespace torchlot::cpu
