// Hopper's tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include <initializer_list>

#include "common/launch.cuh"
#include "common/ptx/barrier.cuh"

namespace narrowcast {

// Makes this thread's writes to shared memory visible to the TMA.
__device__ inline void fence_shared_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// When a load's lines leave L2. These are the policies that `createpolicy` makes on Hopper.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

// A tensor in global memory, which the TMA copies a box at a time. Rows of 64 or 128 bytes are swizzled in
// shared memory. Outside the tensor, loads give zeros and stores do nothing.
struct TensorMap {
  static constexpr int kRowBytes = 128;

  struct Axis {
    int64_t size, stride;  // in elements and in bytes
    int box = 1;
  };

  CUtensorMap map;

  TensorMap() = default;

  // The axes go from the innermost, whose stride is the size of an element: 1, 2 or 4.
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
    const auto type = strides[0] == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : strides[0] == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                        : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const CUresult status = encode(&map, type, rank, const_cast<void*>(base), sizes, strides + 1, box, steps,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS)
      throw std::runtime_error("cuTensorMapEncodeTiled: error " + std::to_string(status));
  }

  // Where a box with rows of `row_bytes` keeps the byte that would otherwise be at `offset`.
  __device__ static uint32_t swizzled(uint32_t offset, int row_bytes) {
    return row_bytes == 128 || row_bytes == 64 ? offset ^ (offset >> 3 & (row_bytes - 16)) : offset;
  }

  __device__ void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this) : "memory"); }

  __device__ void load(void* target, int3 at, Barrier& landed, Eviction eviction = Eviction::kNormal) const {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed)), "l"(uint64_t(eviction))
        : "memory");
  }

  __device__ void load_2d(uint32_t target, int2 at, Barrier& landed, Eviction eviction) const {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
        "l"(this), "r"(at.x), "r"(at.y), "r"(shared_address(&landed)), "l"(uint64_t(eviction))
        : "memory");
  }

  // Loads from a map of five axes, at zero in the second and the third.
  __device__ void load_5d(void* target, int3 at, Barrier& landed,
                          Eviction eviction = Eviction::kNormal) const {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, 0, 0, %3, %4}], [%5], %6;" ::"r"(shared_address(target)),
        "l"(this), "r"(at.x), "r"(at.y), "r"(at.z), "r"(shared_address(&landed)), "l"(uint64_t(eviction))
        : "memory");
  }

  // A multicast: one read of L2 fills `target`, and signals `landed`, in both blocks of a cluster of two.
  __device__ void load_multicast(void* target, int3 at, Barrier& landed) const {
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
