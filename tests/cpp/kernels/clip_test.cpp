#include <array>
#include <cmath>
#include <vector>

#include "csrc/kernels/cpu/kernels.h"
#include "tests/cpp/catch.h"
#include "tests/cpp/kernels/heap_workspace.h"

namespace torchlot::cpu {
namespace {

// Uses small integers, which every type represents and sums exactly.
template <typename T>
void check_rows(int64_t row_count, int64_t column_count) {
  std::vector<T> values(row_count * column_count);
  std::vector<double> weights(row_count);
  std::vector<double> squares(row_count);
  std::vector<Widened<T>> expected(column_count);
  std::vector<Widened<T>> unweighted(column_count);
  for (int64_t i = 0; i < row_count * column_count; ++i) {
    const auto value = static_cast<float>((i * 7 % 11) - 5);
    const int64_t row = i / column_count;
    values[i] = value;
    weights[row] = static_cast<double>(row % 3);
    squares[row] += value * value;
    expected[i % column_count] += weights[row] * value;
    unweighted[i % column_count] += value;
  }
  std::vector<Widened<T>> sums(column_count);
  const std::array arrays{RowMatrix{.values = values.data(),
                                    .row_stride = column_count,
                                    .column_count = column_count,
                                    .sum = sums.data()}};
  const ExampleBatch examples{.arrays = arrays, .example_count = row_count};
  HeapWorkspace workspace;

  std::vector<double> norms(row_count);
  compute_row_norms(workspace, examples, norms.data());
  for (int64_t row = 0; row < row_count; ++row) {
    REQUIRE(std::abs(norms[row] - std::sqrt(squares[row])) <= 1e-15 * norms[row]);
  }
  compute_weighted_row_sums(workspace, examples, weights.data());
  REQUIRE(sums == expected);
  compute_clipped_row_sums(workspace, examples, {.max_norm = 1e9, .epsilon = 0});
  REQUIRE(sums == unweighted);
}

TEST_CASE("norms and sums are exact on and around every tile edge") {
  for (const int64_t column_count : {1, 15, 31, 32, 33, 2047, 2048, 2049, 4200}) {
    for (const int64_t row_count : {1, 7, 14}) {
      check_rows<float>(row_count, column_count);
      check_rows<double>(row_count, column_count);
      check_rows<c10::Half>(row_count, column_count);
      check_rows<c10::BFloat16>(row_count, column_count);
    }
  }
  check_rows<float>(2, (1 << 18) + 1);
  check_rows<c10::Half>(3, 40'000);
  check_rows<float>(701, 333);
}

}  // namespace
}  // namespace torchlot::cpu
