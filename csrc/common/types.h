// Types that kernels and their bindings share. It needs no CUDA header.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define NC_ANYWHERE __host__ __device__
#else
#define NC_ANYWHERE
#endif

namespace narrowcast {

using Stream = void*;

// In the order of FLOAT_DTYPES in ops/runtime/checks.py.
enum class DType : int { kBFloat16, kFloat16, kFloat32 };

// In the order of DeviceError in ops/runtime/errors.py.
enum DeviceError : int {
  kNegativeGroupSize,
  kGroupsExceedRows,
  kIndexOutOfRange,
  kNegativeExpertId,
  kLengthOutsideCache,
  kPageOutsidePool
};

// The device error flags: one word per DeviceError in pinned host memory, which Python reads without
// synchronising. A device-side assertion would kill the CUDA context instead.
using ErrorFlags = volatile int32_t*;

// A device array of int32 or int64.
struct Integers {
  const void* data;
  bool wide;

#ifdef __CUDACC__
  // Not by __ldg, which the assembler may move ahead of the wait for the kernel that writes them.
  __device__ int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
#endif
};

}  // namespace narrowcast
