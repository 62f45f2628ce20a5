#pragma once

#include <cstddef>
#include <vector>

#include "csrc/kernels/backend.h"

namespace torchlot {

// Each block is a separate allocation of the exact size, so that the sanitizer detects overruns.
class HeapWorkspace final : public Workspace {
  void* allocate_bytes(int64_t bytes) override { return blocks_.emplace_back(bytes).data(); }

  std::vector<std::vector<std::byte>> blocks_;
};

}  // namespace torchlot
