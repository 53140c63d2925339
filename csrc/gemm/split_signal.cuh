// How the blocks that split a tile's K tell each other that their partial sums are in global memory.
//
// The memory of a signal need not be cleared: a signal is 64 particular bits, which their only reader resets.
#pragma once

#include "common/launch.cuh"

namespace narrowcast {

constexpr uint64_t kSent = 0xffb1'7c5a'ff93'e6d2;  // two NaNs that no arithmetic gives

__device__ inline void send_signal(uint64_t* outbox) {
  asm volatile("st.release.gpu.b64 [%0], %1;" ::"l"(outbox), "n"(kSent) : "memory");
}

// A whole warp waits, until each lane's signal has come.
__device__ inline void wait_for_signals(uint64_t* inbox) {
  uint64_t signal;
  do {
    asm volatile("ld.acquire.gpu.b64 %0, [%1];" : "=l"(signal) : "l"(inbox) : "memory");
  } while (__any_sync(kWholeWarp, signal != kSent));
  *inbox = 0;
  __syncwarp();
}

}  // namespace narrowcast
