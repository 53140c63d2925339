// Hopper's barriers: the mbarrier, and the cluster's.
#pragma once

#include "common/ptx/memory.cuh"

namespace narrowcast {

// An mbarrier. A phase ends when all expected threads have arrived and all expected bytes have landed.
struct Barrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Keeps the phase open until this thread's copies by cp.async have landed.
  __device__ void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives at the same barrier in a block of the cluster.
  __device__ void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "  mapa.shared::cluster.u32 remote, %0, %1;\n"
        "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  // Stores to the same `target` in a block of the cluster, whose barrier counts the bytes. It needs no fence.
  __device__ void send_to_block(int rank, void* target, float4 values) {
    asm volatile(
        "{ .reg .b32 target, barrier;\n"
        "  mapa.shared::cluster.u32 target, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
        "  st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [target], {%3, %4, %5, %6}, "
        "[barrier]; }"
        :
        : "r"(shared_address(target)), "r"(shared_address(this)), "r"(rank), "f"(values.x), "f"(values.y),
          "f"(values.z), "f"(values.w)
        : "memory");
  }

  __device__ void wait(int parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "  retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra retry; }" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Makes initialised barriers visible to the TMA and to the other blocks of the cluster.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

}  // namespace narrowcast
