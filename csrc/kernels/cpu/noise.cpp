#include <ranges>

#include "csrc/kernels/cpu/chunks.h"
#include "csrc/kernels/cpu/kernels.h"
#include "csrc/kernels/cpu/random_simd.h"

namespace torchlot::cpu {
namespace {

constexpr int64_t kChunkLength = 10'240;
static_assert(kChunkLength % kGaussiansPerTile<float> == 0 &&
                  kChunkLength % kGaussiansPerTile<double> == 0,
              "chunks that shared a tile would repeat its noise");

}  // namespace

void add_noise(Workspace&, const NoiseArgs& noise) {
  std::vector<Chunk> chunks;
  for (const auto [index, target] : std::views::enumerate(noise.targets)) {
    append_chunks(chunks, index, target.count, kChunkLength);
  }
  const NoiseConstants constants(noise.stddev, noise.scale);
  parallel_for_each_chunk(chunks, kChunkLength, [&](const Chunk& chunk) {
    const auto add_to_chunk = [&]<typename T>(T* data) {
      const TileAddress start{.key = &noise.key,
                              .nonce = chunk.array_index,
                              .tile = static_cast<uint64_t>(chunk.begin / kGaussiansPerTile<T>)};
      dispatch_isa([&](auto isa) {
        add_gaussians<isa()>(start, data + chunk.begin, chunk.length, constants);
      });
    };
    std::visit(add_to_chunk, noise.targets[chunk.array_index].data);
  });
}

}  // namespace torchlot::cpu
