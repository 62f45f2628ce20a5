#include <ATen/Parallel.h>

#include <vector>

#include "csrc/kernels/cpu/gram_simd.h"
#include "csrc/kernels/cpu/kernels.h"

namespace torchlot::cpu {
namespace {

constexpr int64_t kEntriesPerThread = 16384;

template <typename T>
void add_example(const GramNorms& job, int64_t example, std::vector<RowNorms>& row_norms) {
  const int64_t rows = job.rows;
  const T* left = static_cast<const T*>(job.left) + (example * rows * rows);
  const T* right = static_cast<const T*>(job.right) + (example * rows * rows);
  for (int64_t t = 0; t < rows; ++t) {
    row_norms[t] = get_row_norms(left, right, rows, t);
  }
  // The matrices are symmetric, so a row stands for its column.
  for (int64_t s = 0; s < rows; ++s) {
    GramColumn column;
    for (int64_t t = 0; t < rows; ++t) {
      column.add(left[(s * rows) + t], right[(s * rows) + t], row_norms[t]);
    }
    column.add_to(job.totals[example], row_norms[s], job.bounds);
  }
}

}  // namespace

void compute_grams(const Grams& job) {
  // Each thread takes whole examples, since the last chunk may be short.
  const int64_t grain = ceil_div(kEntriesPerThread, (job.rows * job.columns) + 1);
  at::parallel_for(0, job.examples, grain, [&](int64_t begin, int64_t end) {
    for (int64_t example = begin; example < end; ++example) {
      for (int64_t task = example; task < job.count_tasks(); task += job.examples) {
        dispatch_isa([&](auto isa) { compute_chunk_gram<isa()>(job.get_chunk(task)); });
      }
    }
  });
}

void add_gram_norms(Workspace&, const GramNorms& job) {
  const int64_t grain = ceil_div(kEntriesPerThread, (job.rows * job.rows) + 1);
  at::parallel_for(0, job.examples, grain, [&](int64_t begin, int64_t end) {
    std::vector<RowNorms> row_norms(job.rows);
    for (int64_t example = begin; example < end; ++example) {
      (job.is_double ? add_example<double> : add_example<float>)(job, example, row_norms);
    }
  });
}

}  // namespace torchlot::cpu
