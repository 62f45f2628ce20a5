#include <vector>

#include "csrc/kernels/cuda/array_table.cuh"
#include "csrc/kernels/cuda/elements.cuh"
#include "csrc/kernels/cuda/kernels.h"
#include "csrc/kernels/noise_math.h"
#include "csrc/random/keys.h"

namespace torchlot::cuda {
namespace {

constexpr int64_t kTilesPerChunk = kThreadsPerBlock / kTileBlocks;

// A key passed as a parameter would be frozen into a graph, and every replay would repeat its
// noise.
__global__ void next_replay_kernel(GraphRngState* state, Key* key) {
  if (get_thread_index() == 0) {
    *key = derive_key(state->key, Purpose::kGraphReplay, atomicAdd(&state->replay_count, 1ULL));
  }
}

// A thread for each ChaCha block.
template <typename T>
__device__ void add_to_chunk(T* data, int64_t length, int64_t chunk, const Key& key, uint64_t nonce,
                             const NoiseConstants& constants) {
  using Real = Widened<T>;
  const int64_t counter = (chunk * kThreadsPerBlock) + get_thread_index();
  const int64_t first = (counter / kTileBlocks * kGaussiansPerTile<T>)+(counter % kTileBlocks);
  if (first >= length) {
    return;
  }
  constexpr int kValues = 2 * kGaussianPairsPerBlock<T>;
  const auto count =
      static_cast<int>(std::min<int64_t>(ceil_div(length - first, kTileBlocks), kValues));
  // The loads are in flight while the cipher runs.
  const auto values = load_batch<T, kValues>(data + first, StaticStride<kTileBlocks>{}, count);
  const Block words = chacha_block(key, nonce, counter);
  const auto store_pair = [&](int pair, const auto& noisy) {
    T* const address = data + first + (2 * kTileBlocks * pair);
    if (2 * pair < count) {
      address[0] = static_cast<T>(noisy.first);
    }
    if ((2 * pair) + 1 < count) {
      address[kTileBlocks] = static_cast<T>(noisy.second);
    }
  };
  uint32_t refinement_mask = 0;
#pragma unroll
  for (int pair = 0; pair < kGaussianPairsPerBlock<T>; ++pair) {
    const PairSample<Real> sample = sample_pair<Real>(pair, [&](int word) { return words[word]; });
    const NoisyPair<Real> noisy =
        add_pair_sample<Real>(values[2 * pair], values[(2 * pair) + 1], sample, constants);
    if (noisy.needs_refinement != 0) {
      refinement_mask |= 1U << pair;
    } else {
      store_pair(pair, noisy);
    }
  }
  // About one thread in 1,000 has such a pair. Its elements still hold their input values.
#pragma unroll 1
  for (int pair = 0; refinement_mask != 0; ++pair, refinement_mask >>= 1) {
    if ((refinement_mask & 1U) == 0) {
      continue;
    }
    const auto inputs = load_batch<Real, 2>(data + first + (2 * kTileBlocks * pair),
                                            StaticStride<kTileBlocks>{}, count - (2 * pair));
    store_pair(pair, refine_noisy_pair(inputs[0], inputs[1], pair, key, nonce, counter, constants));
  }
}

__global__ void __launch_bounds__(kThreadsPerBlock, 4)
    noise_kernel(const __grid_constant__ ArrayTable table, Key given_key, const Key* replay_key,
                 const __grid_constant__ NoiseConstants constants) {
  const Key key = replay_key != nullptr ? *replay_key : given_key;
  for (int64_t task = get_block_index(); task < table.task_count; task += get_block_count()) {
    const int index = table.find_job(task);
    const ArrayEntry& array = table.jobs[index];
    visit_floats(array.type, array.values, [&](auto* data) {
      add_to_chunk(data, array.length, task - table.first_tasks[index], key,
                   table.earlier_jobs + index, constants);
    });
  }
}

}  // namespace

void add_noise(Workspace& workspace, const NoiseArgs& noise) {
  Key* replay_key = nullptr;
  if (auto* state = workspace.allocate_graph_rng_state(noise.key)) {
    replay_key = workspace.allocate<Key>(1);
    launch_kernel("next_replay", workspace, 1, next_replay_kernel, state, replay_key);
  }
  std::vector<ArrayEntry> entries;
  entries.reserve(noise.targets.size());
  for (const NoiseTarget& target : noise.targets) {
    entries.push_back(make_array_entry(target.data, target.count));
  }
  const auto count_chunks = [](const ArrayEntry& array) {
    return ceil_div(array.length, kTilesPerChunk * (array.type == c10::ScalarType::Double
                                                        ? kGaussiansPerTile<double>
                                                        : kGaussiansPerTile<float>));
  };
  ArrayTable::for_each_table(entries, count_chunks, [&](const ArrayTable& table) {
    launch_kernel("noise", workspace, table.task_count, noise_kernel, table,
                  replay_key != nullptr ? Key{} : noise.key, replay_key,
                  NoiseConstants(noise.stddev, noise.scale));
  });
}

}  // namespace torchlot::cuda
