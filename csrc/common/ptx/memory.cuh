// Moving data to and from shared memory: ldmatrix, stmatrix, cp.async and prefetches.
#pragma once

#include <nv/target>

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

// The same for four 8x8 matrices of 16-bit values, which it transposes.
__device__ inline void load_matrices_transposed(uint32_t row, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row)
               : "memory");
}

// Stores four 8x8 matrices of 16-bit values, from sm_90 on. Lane i names row i % 8 of matrix i / 8.
template <bool kTransposed>
__device__ void store_matrices(void* row, const uint32_t (&matrices)[4]) {
#define NC_STORE(HOW)                                                                 \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" HOW                                    \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)),      \
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3]) \
               : "memory")
  if constexpr (kTransposed) {
    NC_STORE(".trans");
  } else {
    NC_STORE("");
  }
#undef NC_STORE
}

// Starts a copy from global memory. Lanes that copy the same word are serialised, so none should.
__device__ inline void copy_4_bytes(uint32_t target, const void* source) {
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// Starts a copy from global memory. L2 prefetches the kAhead bytes around the source; more uses DRAM better,
// if they are read before they are evicted.
template <int kAhead>
__device__ void copy_16_bytes(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::%2B [%0], [%1], 16;" ::"r"(target), "l"(source), "n"(kAhead)
               : "memory");
}

// Copies the first `bytes` of 16, and zeroes the others.
__device__ inline void copy_up_to_16_bytes(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

// The same for the first `bytes` of 4.
__device__ inline void copy_up_to_4_bytes(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until all but the last `kPending` of this thread's committed batches have landed.
template <int kPending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ inline void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The address and the size are multiples of 16 bytes. Before sm_90, this does nothing.
__device__ inline void prefetch_to_l2(const void* address, int bytes) {
  NV_IF_TARGET(NV_PROVIDES_SM_90,
               (asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));))
}

}  // namespace narrowcast
