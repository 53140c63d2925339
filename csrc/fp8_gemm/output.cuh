// A consumer's way out: it fills one of two buffers of 64 tokens, and the TMA drains that while the other is
// filled, or the next tile multiplied.
#pragma once

#include "common/dtype.cuh"
#include "common/gate.cuh"
#include "fp8_gemm/block.cuh"

namespace narrowcast {

__device__ inline int thread_in_consumer() { return threadIdx.x % kWarpgroupSize; }

class Output {
 public:
  __device__ Output(const Parameters& p, Shared& shared, int consumer)
      : map_(p.output), buffers_(shared.store_buffers[consumer]), consumer_(consumer) {}

  // Shared memory must outlive the stores that read it.
  __device__ ~Output() {
    if (thread_in_consumer() == 0) wait_for_store_reads<0>();
  }

  // Also a barrier for the consumer, as is `send`.
  __device__ uint8_t* take_buffer() const {
    if (thread_in_consumer() == 0) wait_for_store_reads<1>();
    sync_warpgroup(consumer_);
    return buffers_[turn_];
  }

  __device__ void send(int first_output, int first_row, int rows) {
    fence_shared_for_tma();
    sync_warpgroup(consumer_);
    if (thread_in_consumer() == 0)
      map_.store_rows(buffers_[turn_], first_output, first_row, min(rows, kStoreTokens));
    turn_ ^= 1;
  }

 private:
  const RaggedOutput& map_;
  StoreBuffers& buffers_;
  const int consumer_;
  int turn_ = 0;
};

}  // namespace narrowcast
