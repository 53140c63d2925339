// Ways into and out of shared memory that every GPU from sm_80 on has.
#pragma once

#include "common/types.h"

namespace narrowcast {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <typename T>
__device__ T load_shared(uint32_t address) {
  return *static_cast<const T*>(__cvta_shared_to_generic(address));
}

// Loads matrices of 8 rows of 16 bytes. Lane i names row i % 8 of matrix i / 8, and gets word i % 4 of each
// matrix's row i / 4.
template <int kCount>
__device__ void load_matrices(uint32_t row, uint32_t (&words)[kCount]) {
  if constexpr (kCount == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(words[0]), "=r"(words[1])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row)
                 : "memory");
  }
}

// These start a copy from global memory. Lanes that copy the same word take turns, so none should.
__device__ inline void copy_4_bytes(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// L2 fetches the kAhead bytes around the source. More is kinder to DRAM, if they are wanted before they are
// evicted.
template <int kAhead>
__device__ void copy_16_bytes(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::%2B [%0], [%1], 16;" ::"r"(target), "l"(source), "n"(kAhead)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the last `kPending` of this thread's committed batches have landed.
template <int kPending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace narrowcast
