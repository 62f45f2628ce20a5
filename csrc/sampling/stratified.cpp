#include "csrc/sampling/stratified.h"

#include <numeric>
#include <span>
#include <utility>

#include "csrc/check.h"
#include "csrc/kernels/floats.h"
#include "csrc/random/keys.h"

namespace torchlot {
namespace {

int64_t get_rows_per_unit(int64_t batch_size, std::string_view method) {
  check_argument(batch_size >= 1 && batch_size <= BatchGenerator::kMaxBatchSize,
                 "batch_size is {}: use an integer from 1 to 2^30", batch_size);
  check_argument(method == "stratified" || method == "per_stream",
                 "method is '{}': use 'stratified' or 'per_stream'", method);
  return method == "per_stream" ? batch_size : 1;
}

}  // namespace

StratifiedBatchGenerator::StratifiedBatchGenerator(Mixture mixture, int64_t batch_size,
                                                   std::string_view method,
                                                   std::optional<int64_t> shuffle_block_size,
                                                   const Key& key)
    : BatchGenerator(std::move(mixture), static_cast<double>(batch_size)),
      batch_size_(batch_size),
      rows_per_unit_(get_rows_per_unit(batch_size, method)),
      apportionment_(mixture_, batch_size / rows_per_unit_) {
  const int64_t block_size = shuffle_block_size.value_or(Mixture::kMaxExamples);
  check_argument(block_size >= 1, "shuffle_block_size is {}: use an integer, at least 1",
                 block_size);
  for (size_t stream = 0; stream < mixture_.stream_count(); ++stream) {
    const Key stream_key = derive_key(key, Purpose::kShuffling, stream);
    permutations_.emplace_back(mixture_.offset(stream), mixture_.size(stream), block_size,
                               (uint64_t{stream_key[0]} << 32) | stream_key[1]);
  }
}

std::vector<int64_t> StratifiedBatchGenerator::generate_batch(uint64_t step, int64_t rank,
                                                              int64_t world_size) const {
  // This rank's next row, relative to the start of the current stream.
  int64_t row = get_first_row(step, rank, world_size);
  const auto count_local_rows = [&](int64_t end) {
    return row < end ? ceil_div(end - row, world_size) : 0;
  };
  std::vector<int64_t> indices(count_local_rows(batch_size_));
  std::span<int64_t> unfilled(indices);
  for (const auto& [stream, unit_count, prior_unit_count] : apportionment_.compute_quotas(step)) {
    const int64_t row_count = unit_count * rows_per_unit_;
    const int64_t local_row_count = count_local_rows(row_count);
    permutations_[stream].read_indices((prior_unit_count * rows_per_unit_) + row, world_size,
                                       unfilled.first(local_row_count));
    unfilled = unfilled.subspan(local_row_count);
    row = row - row_count + (local_row_count * world_size);
  }
  return indices;
}

// The round-robin assignment continues from the previous batch, so the ranks' total row counts
// differ by at most one. It shifts by one rank whenever it returns to its starting rank, so each
// rank starts once in a cycle of `world_size` steps. Each cycle has a new offset, since a stream
// with the same period would otherwise always be assigned to the same rank.
int64_t StratifiedBatchGenerator::get_first_row(uint64_t step, int64_t rank,
                                                int64_t world_size) const {
  const auto cycle_step = static_cast<int64_t>(step % world_size);
  const int64_t wrap_count = cycle_step / (world_size / std::gcd(batch_size_, world_size));
  const Uint128 rank_offset = (static_cast<Uint128>(cycle_step) * batch_size_) + wrap_count +
                              scale_to_range(step / world_size * kGoldenGamma, world_size);
  const auto starting_rank = static_cast<int64_t>(rank_offset % world_size);
  return rank - starting_rank + (rank < starting_rank ? world_size : 0);
}

}  // namespace torchlot
