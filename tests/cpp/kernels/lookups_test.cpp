#include "csrc/kernels/cpu/lookups.h"

#include <vector>

#include "tests/cpp/catch.h"

namespace torchlot::cpu {
namespace {

TEST_CASE("an example's lookups of one row are merged into the first") {
  const std::vector<int64_t> rows{7, 2, 7, 7, /*the second example*/ 2, 5, 5, 0};
  const std::vector<float> values{1, 2, 4, 8, 16, 32, 64, 128};
  std::vector<float> merged(values.size(), -1);
  merge_lookups<float>({.examples = 2,
                        .rows_per_example = 4,
                        .width = 1,
                        .rows = rows.data(),
                        .values = values.data()},
                       merged.data());
  REQUIRE(merged == std::vector<float>{13, 2, 0, 0, 16, 96, 0, 128});
}

}  // namespace
}  // namespace torchlot::cpu
