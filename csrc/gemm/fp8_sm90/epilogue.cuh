// The epilogue's stores. A consumer fills one of two buffers of 64 tokens, and the TMA drains it while the
// other is filled, or the next tile is multiplied.
#pragma once

#include "common/dtype.cuh"
#include "common/gated_activation.cuh"
#include "gemm/fp8_sm90/block.cuh"

namespace narrowcast {

__device__ inline int thread_in_consumer() { return threadIdx.x % kWarpgroupSize; }

class EpilogueStore {
 public:
  __device__ EpilogueStore(const Parameters& p, StoreBuffers& buffers, int consumer)
      : map_(p.output), buffers_(buffers), consumer_(consumer) {}

  // Shared memory must outlive the stores that read it.
  __device__ ~EpilogueStore() {
    if (thread_in_consumer() == 0) wait_for_store_reads<0>();
  }

  // Synchronises the consumer's warpgroup, as does `send`.
  __device__ uint8_t* take_buffer() const {
    if (thread_in_consumer() == 0) wait_for_store_reads<1>();
    sync_warpgroup(consumer_);
    return buffers_[turn_];
  }

  __device__ void send(int first_output, int first_row, int rows) {
    fence_shared_for_tma();
    sync_warpgroup(consumer_);
    if (thread_in_consumer() == 0)
      map_.store_rows(buffers_[turn_], first_output, first_row, min(rows, kStoreBoxM));
    // Without this the compiler takes the whole consumer for divergent, and keeps nothing in uniform
    // registers.
    __syncwarp();
    turn_ ^= 1;
  }

 private:
  const RaggedOutput& map_;
  StoreBuffers& buffers_;
  const int consumer_;
  int turn_ = 0;
};

}  // namespace narrowcast
