// Hopper's barriers, clusters and tensor memory accelerator (TMA), behind names.
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "common/launch.cuh"
#include "common/shared_memory.cuh"

namespace narrowcast {

constexpr int kWarpgroupSize = 128;

// A phase ends when all expected threads have arrived and all expected bytes have landed.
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

  // Arrives at this barrier's twin in a block of the cluster.
  __device__ void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 twin;\n"
        "  mapa.shared::cluster.u32 twin, %0, %1;\n"
        "  mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(shared_address(this)),
        "r"(rank)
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

__device__ inline void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Makes initialised barriers visible to the TMA and to the other blocks of the cluster.
__device__ inline void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Makes this thread's writes to shared memory visible to the TMA.
__device__ inline void fence_shared_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Barrier 0 belongs to __syncthreads.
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

// Stores four 8x8 matrices of 16-bit values. Lane i names row i % 8 of matrix i / 8.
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

// A tensor in global memory, which the TMA copies a box at a time. Rows of 64 or 128 bytes are swizzled in
// shared memory. Outside the tensor, loads give zeros and stores do nothing.
struct TensorMap {
  static constexpr int kRowBytes = 128;

  struct Axis {
    int64_t size, stride;  // in elements and in bytes
    int box = 1;
  };

  CUtensorMap map;

  // The axes go from the innermost, whose stride is the size of an element: 1 or 2.
  TensorMap(const void* base, std::initializer_list<Axis> axes) {
    // Fetched through the runtime, so that the op links and loads without a driver library.
    static const auto encode = [] {
      void* function;
      check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    cuuint64_t sizes[5], strides[5];
    cuuint32_t box[5], steps[] = {1, 1, 1, 1, 1}, rank = 0;
    for (const Axis& axis : axes)
      sizes[rank] = axis.size, strides[rank] = axis.stride, box[rank++] = axis.box;
    const int row_bytes = box[0] * strides[0];
    const auto swizzle = row_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                         : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_NONE;
    const CUresult status =
        encode(&map, strides[0] == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank,
               const_cast<void*>(base), sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
               swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
      throw std::runtime_error("cuTensorMapEncodeTiled: error " + std::to_string(status));
  }

  // Where a box with rows of `row_bytes` keeps the byte that would otherwise be at `offset`.
  __device__ static uint32_t swizzled(uint32_t offset, int row_bytes) {
    return row_bytes == 128 || row_bytes == 64 ? offset ^ (offset >> 3 & (row_bytes - 16)) : offset;
  }

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  __device__ void load(void* target, int3 at, Barrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(target)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed))
        : "memory");
  }

  // For five axes, from the start of the second and the third.
  __device__ void load_folded(void* target, int3 at, Barrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, 0, 0, %3, %4}], [%5];" ::"r"(shared_address(target)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed))
        : "memory");
  }

  // One read of L2 fills `target`, and signals `landed`, in both blocks of a cluster of two.
  __device__ void load_into_pair(void* target, int3 at, Barrier& landed) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed)), "h"(uint16_t(0b11))
        : "memory");
  }

  __device__ void store(const void* source, int3 at) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
        "cp.async.bulk.commit_group;" ::"l"(this),
        "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(source))
        : "memory");
  }
};

// Waits until all but the last `kPending` of this thread's TMA stores have read their source.
template <int kPending>
__device__ void wait_for_store_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

}  // namespace narrowcast
