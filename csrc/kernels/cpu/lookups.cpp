#include "csrc/kernels/cpu/lookups.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <vector>

#include "csrc/kernels/cpu/chunks.h"
#include "csrc/kernels/floats.h"
#include "csrc/random/split_mix.h"

namespace torchlot::cpu {
namespace {

constexpr int64_t kEmptySlot = -1;

}  // namespace

template <typename T>
void merge_lookups(const Lookups<T>& lookups, T* merged) {
  const int64_t rows_per_example = lookups.rows_per_example;
  const int64_t width = lookups.width;
  const int bits = std::bit_width(static_cast<uint64_t>(rows_per_example)) + 1;
  const int64_t grain = ceil_div(kGrainSize, (rows_per_example * width) + 1);
  at::parallel_for(0, lookups.examples, grain, [&](int64_t begin, int64_t end) {
    // A hash table of each row's first lookup.
    std::vector<int64_t> first_lookups(size_t{1} << bits);
    for (int64_t example = begin; example < end; ++example) {
      const int64_t start = example * rows_per_example;
      std::copy_n(lookups.values + (start * width), rows_per_example * width,
                  merged + (start * width));
      std::ranges::fill(first_lookups, kEmptySlot);
      for (int64_t lookup = start; lookup < start + rows_per_example; ++lookup) {
        const int64_t row = lookups.rows[lookup];
        size_t slot = (static_cast<uint64_t>(row) * kGoldenGamma) >> (64 - bits);
        while (first_lookups[slot] != kEmptySlot && lookups.rows[first_lookups[slot]] != row) {
          slot = (slot + 1) & (first_lookups.size() - 1);
        }
        if (first_lookups[slot] == kEmptySlot) {
          first_lookups[slot] = lookup;
        } else {
          T* sums = merged + (first_lookups[slot] * width);
          T* values = merged + (lookup * width);
          std::transform(values, values + width, sums, sums, std::plus<>());
          std::fill_n(values, width, 0);
        }
      }
    }
  });
}

template void merge_lookups(const Lookups<float>&, float*);
template void merge_lookups(const Lookups<double>&, double*);

}  // namespace torchlot::cpu
