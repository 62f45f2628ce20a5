#include "csrc/sampling/stratified.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/cpp/catch.h"

namespace torchlot {
namespace {

template <typename Weight>
Mixture make_mixture(int stream_count, const Weight& get_weight) {
  std::vector<Stream> streams(stream_count);
  for (int stream = 0; stream < stream_count; ++stream) {
    streams[stream] = {.size = 100, .proportion = get_weight(stream)};
  }
  return Mixture(streams);
}

TEST_CASE("the drift bound is at most 4") {
  for (uint64_t seed = 0; seed < 40; ++seed) {
    const auto uniform = [&](int stream) { return std::ldexp(split_mix(seed, stream + 1), -64); };
    const int stream_count = 2 + static_cast<int>(scale_to_range(split_mix(seed, 0), 2000));
    const std::vector<Mixture> mixtures{
        make_mixture(stream_count, uniform),
        make_mixture(stream_count, [&](int stream) { return std::exp(-30 * uniform(stream)); }),
        make_mixture(stream_count, [&](int stream) { return 1 + (1e-3 * uniform(stream)); }),
        make_mixture(stream_count,
                     [&](int stream) { return stream == 0 ? stream_count * uniform(0) : 1.0; })};
    for (const Mixture& mixture : mixtures) {
      for (const int unit_count : {1, 32, stream_count / 2, stream_count, 100'003}) {
        REQUIRE(Apportionment(mixture, unit_count).compute_drift_bound() <= 4);
      }
    }
  }
}

TEST_CASE("cumulative counts stay within the drift bound at early and late steps") {
  constexpr int kUnitCount = 7;
  constexpr int kTotalWeight = 20 * 21 / 2;
  const Apportionment apportionment(make_mixture(20, [](int stream) { return stream + 1.0; }),
                                    kUnitCount);
  const double bound = apportionment.compute_drift_bound();
  for (const uint64_t first_step : {uint64_t{0}, (uint64_t{1} << 63) - 100}) {
    for (uint64_t step = first_step; step < first_step + 100; ++step) {
      int64_t total_unit_count = 0;
      for (const auto& [stream, unit_count, prior_unit_count] :
           apportionment.compute_quotas(step)) {
        const Uint128 exact = Uint128{step} * kUnitCount * (stream + 1);
        const auto excess = static_cast<int64_t>((prior_unit_count * kTotalWeight) - exact);
        REQUIRE(static_cast<double>(std::abs(excess)) <= bound * kTotalWeight);
        total_unit_count += unit_count;
      }
      REQUIRE(total_unit_count == kUnitCount);
    }
  }
}

TEST_CASE("every epoch is a permutation, for any block size") {
  for (int64_t size = 1; size <= 70; ++size) {
    std::vector<int64_t> expected(size);
    std::ranges::iota(expected, 5);
    for (int64_t block_size = 1; block_size <= size; ++block_size) {
      std::vector<int64_t> epoch(size);
      EpochPermutations(5, size, block_size, size)
          .read_indices(static_cast<Uint128>(size) * block_size, 1, epoch);
      std::ranges::sort(epoch);
      REQUIRE(epoch == expected);
    }
  }
}

TEST_CASE("a seed's order never changes, since saved positions refer to it") {
  const Mixture mixture({{.size = 1000}, {.size = 1'000'000'000'000, .choose = 2000}});
  CHECK(StratifiedBatchGenerator(mixture, 4, "stratified", std::nullopt, Key{42})
            .generate_global_batch(7) == std::vector<int64_t>{706, 5, 957041609937, 59405454977});
  CHECK(StratifiedBatchGenerator(mixture, 4, "per_stream", 100, Key{42}).generate_batch(7, 1, 2) ==
        std::vector<int64_t>{320, 374});
}

}  // namespace
}  // namespace torchlot
