// Each lane runs until it blocks before the next one starts, and each warp until it reaches a block
// barrier. The order of both alternates, so a missing barrier gives a wrong result in either
// direction.

// Its longjmp rejects a jump to another stack.
#undef _FORTIFY_SOURCE

#include <c10/util/Exception.h>
#include <cuda_runtime.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <numeric>
#include <span>
#include <utility>

dim3 threadIdx;
dim3 blockIdx;
dim3 gridDim;

namespace {

constexpr unsigned kWarpSize = 32;
using shim::kMaxThreads;
constexpr size_t kStackBytes = size_t{64} << 10;

enum class WaitReason : uint8_t {
  kWarpBarrier,
  kShuffle,
  kBallot,
  kExchange,
  kBlockBarrier,
  kNextBlock
};

struct Fiber {
  std::jmp_buf context;
  WaitReason wait_reason;
  std::array<char, kStackBytes> stack;
};

std::array<Fiber, kMaxThreads> fibers;
// Each lane's operand of the exchange in progress, and of the last completed one.
std::array<uint32_t, kWarpSize> pending_operands;
std::array<uint32_t, kWarpSize> operands;
std::array<shim::LaneWords, kWarpSize> pending_words;
std::array<shim::LaneWords, kWarpSize> lane_words;
alignas(128) std::array<std::byte, shim::kMaxSharedBytes> dynamic_shared_memory;
std::jmp_buf scheduler;
const std::function<void()>* running_kernel = nullptr;
bool has_started_fibers = false;

// Unlike swapcontext, this makes no system call.
void switch_context(std::jmp_buf& from, std::jmp_buf& to) {
  if (_setjmp(from) == 0) {
    _longjmp(to, 1);
  }
}

void wait_for(WaitReason reason, uint32_t operand = 0) {
  pending_operands[threadIdx.x % kWarpSize] = operand;
  fibers[threadIdx.x].wait_reason = reason;
  switch_context(fibers[threadIdx.x].context, scheduler);
}

void start_fiber(unsigned thread) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fibers[thread].stack.data(), .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(
      &context,
      [] {
        while (true) {
          wait_for(WaitReason::kNextBlock);
          (*running_kernel)();
        }
      },
      0);
  threadIdx.x = thread;
  if (_setjmp(scheduler) == 0) {
    setcontext(&context);
  }
}

WaitReason get_common_wait_reason(unsigned first, unsigned count) {
  const std::span<const Fiber> group(&fibers[first], count);
  TORCH_CHECK(std::ranges::count(group, group[0].wait_reason, &Fiber::wait_reason) == count,
              "only part of a warp or block reached a barrier, a shuffle or a ballot");
  return group[0].wait_reason;
}

void run_warp(unsigned first, bool is_reversed) {
  do {
    for (unsigned i = 0; i < kWarpSize; ++i) {
      threadIdx.x = first + (is_reversed ? kWarpSize - 1 - i : i);
      switch_context(scheduler, fibers[threadIdx.x].context);
    }
    operands = pending_operands;
    if (fibers[first].wait_reason == WaitReason::kExchange) {
      lane_words = pending_words;
    }
  } while (get_common_wait_reason(first, kWarpSize) < WaitReason::kBlockBarrier);
}

void run_block(unsigned threads) {
  bool is_reversed = blockIdx.x % 2 == 1;
  do {
    for (unsigned i = 0; i < threads; i += kWarpSize) {
      run_warp(is_reversed ? threads - kWarpSize - i : i, i / kWarpSize % 2 == 0);
    }
    is_reversed = !is_reversed;
  } while (get_common_wait_reason(0, threads) != WaitReason::kNextBlock);
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier)
void __syncthreads() { wait_for(WaitReason::kBlockBarrier); }

void __syncwarp() { wait_for(WaitReason::kWarpBarrier); }

uint32_t __shfl_sync(unsigned, uint32_t value, int lane) {
  wait_for(WaitReason::kShuffle, value);
  return operands[static_cast<unsigned>(lane) % kWarpSize];
}

uint32_t __ballot_sync(unsigned, int condition) {
  wait_for(WaitReason::kBallot, condition != 0 ? 1U << (threadIdx.x % kWarpSize) : 0);
  return std::accumulate(operands.begin(), operands.end(), 0U);
}
// NOLINTEND(bugprone-reserved-identifier)

const std::array<shim::LaneWords, 32>& shim::exchange_in_warp(const LaneWords& words) {
  pending_words[threadIdx.x % kWarpSize] = words;
  wait_for(WaitReason::kExchange);
  return lane_words;
}

std::byte* get_dynamic_shared_memory() { return dynamic_shared_memory.data(); }

void shim::run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  // An exception leaves fibers inside a kernel, and the flag false.
  if (!std::exchange(has_started_fibers, false)) {
    for (unsigned thread = 0; thread < kMaxThreads; ++thread) {
      start_fiber(thread);
    }
  }
  running_kernel = &kernel;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    run_block(threads);
  }
  has_started_fibers = true;
}
