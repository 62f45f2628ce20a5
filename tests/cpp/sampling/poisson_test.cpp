#include "csrc/sampling/poisson.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "csrc/check.h"
#include "csrc/random/keys.h"
#include "csrc/random/transforms.h"
#include "tests/cpp/catch.h"

namespace torchlot {
namespace {

const Key kKey{42};

TEST_CASE("a key gives the same batch on every instruction set") {
  const PoissonBatchGenerator generator(Mixture(std::vector{Stream{.size = 1'000'000}}), 1000,
                                        std::nullopt, kKey);
  const Key key = derive_key(kKey, Purpose::kSampling, 3);
  const Geometric distribution(1e-3);
  std::vector<int64_t> expected{-1};
  for (uint64_t i = 0; expected.back() < 1'000'000; ++i) {
    // A tile's 16 blocks each give a gap from their first four words, and then from the next four.
    const Block words = chacha_block(key, 0, (i / 64 * 16) + (i % 16));
    const uint64_t word = i % 64 / 16 * 4;
    expected.push_back(expected.back() + 1 + distribution(words[word], words[word + 1], 0));
  }
  CHECK(generator.generate_global_batch(3) ==
        std::vector(expected.begin() + 1, expected.end() - 1));
}

TEST_CASE("each stream is sampled at its own rate") {
  const Mixture mixture({{.size = 100, .repeat = 3}, {.size = 5, .choose = 0}, {.size = 700}});
  const PoissonBatchGenerator generator(mixture, 50, std::nullopt, kKey);
  const std::vector<double> rates{0.15, 0, 0.05};

  constexpr int kSteps = 2000;
  std::vector<double> counts(3);
  for (int step = 0; step < kSteps; ++step) {
    const std::vector<int64_t> indices = generator.generate_global_batch(step);
    REQUIRE(std::ranges::adjacent_find(indices, std::greater_equal{}) == indices.end());
    std::vector<int64_t> streams(indices.size());
    mixture.find_streams(indices, streams);
    for (const int64_t stream : streams) {
      ++counts.at(stream);
    }
  }
  for (size_t stream = 0; stream < rates.size(); ++stream) {
    const double mean = rates[stream] * kSteps * mixture.size(stream);
    CHECK(std::abs(generator.rates()[stream] - rates[stream]) < 1e-15);
    CHECK(std::abs(counts[stream] - mean) <= 4 * std::sqrt(mean));
  }
}

TEST_CASE("caps sum to max_batch_size, and give every stream at least one row") {
  const Mixture mixture({{.size = 10}, {.size = 5000}, {.size = 5000}, {.size = 90'000}});
  for (const int64_t max_batch_size : {4, 5, 100, 131, 1'000'000}) {
    const std::vector<int64_t> caps =
        PoissonBatchGenerator(mixture, 100, max_batch_size, kKey).caps();
    CHECK(std::reduce(caps.begin(), caps.end()) == max_batch_size);
    CHECK(std::ranges::min(caps) >= 1);
  }
  CHECK_THROWS_AS(PoissonBatchGenerator(mixture, 100, 3, kKey), c10::ValueError);
}

TEST_CASE("the batch for a seed is the same on every instruction set") {
  const PoissonBatchGenerator generator(Mixture({Stream{.size = 1'000'000'000'000}}), 4,
                                        std::nullopt, kKey);
  CHECK(generator.generate_global_batch(7) ==
        std::vector<int64_t>{182156383115, 341807398510, 398364836244, 450262213957, 474494937427,
                             504859485669, 517496600653});
}

}  // namespace
}  // namespace torchlot
