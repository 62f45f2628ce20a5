// Prints each operator's median seconds per call on tiny input, as deployment.py measures them.
#include <ATen/ATen.h>
#include <torchlot/torchlot.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <map>

int main() {
  constexpr int kRoundCount = 301;
  constexpr int kCallsPerRound = 200;
  const at::Tensor x = at::randn({8, 4});
  const at::Tensor offsets = at::tensor({0, 3, 8}, at::kLong);
  const std::map<std::string, std::function<void()>> calls{
      {"sum", [&] { at::sum(x, 0); }},
      {"segment_reduce", [&] { torchlot::segment_reduce(x, offsets); }},
      {"example_norms", [&] { torchlot::example_norms(x); }},
      {"clipped_sum", [&] { torchlot::clipped_sum(x, 1); }},
      {"pad_to_multiple", [&] { torchlot::pad_to_multiple(offsets); }},
      {"add_noise_", [&] { torchlot::add_noise_(x, 1); }}};

  std::map<std::string, std::vector<double>> samples;
  for (int round = 0; round < kRoundCount; ++round) {
    for (const auto& [name, call] : calls) {
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < kCallsPerRound; ++i) {
        call();
      }
      const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
      samples[name].push_back(elapsed.count() / kCallsPerRound);
    }
  }
  for (auto& [name, times] : samples) {
    std::ranges::sort(times);
    std::cout << name << ' ' << times[kRoundCount / 2] << '\n';
  }
}
