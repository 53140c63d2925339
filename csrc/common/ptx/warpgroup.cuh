// Hopper's warpgroups: their barrier, the election of a lane, and the registers that each may use.
#pragma once

#include "common/types.h"

namespace narrowcast {

constexpr int kWarpgroupSize = 128;

// A named barrier for each warpgroup. Barrier 0 belongs to __syncthreads.
__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, %1;" ::"r"(warpgroup + 1), "n"(kWarpgroupSize) : "memory");
}

// True in one lane. Unlike `lane == 0`, it tells the compiler so, and TMA operands stay uniform.
__device__ inline bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int kRegisters>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace narrowcast
