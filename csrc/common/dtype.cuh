// Moving bf16, fp16 and fp32 between memory and floats. The type is a run-time value: the branch is
// uniform and costs nothing beside the memory traffic, and it divides the build time by three.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/types.h"

namespace narrowcast {

__host__ __device__ constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Calls `function` with a value of the type, for a kernel in which even the branch would count.
template <typename Function>
void with_dtype(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(__nv_bfloat16{});
  if (dtype == DType::kFloat16) return function(__half{});
  function(float{});
}

// Branches once, around all the loads or stores of `function`, which could otherwise not be in flight
// together.
template <typename Function>
__device__ void with_known_dtype(DType dtype, Function function) {
  if (dtype == DType::kBFloat16) return function(DType::kBFloat16);
  if (dtype == DType::kFloat16) return function(DType::kFloat16);
  function(DType::kFloat32);
}

__device__ inline float load_value(const void* array, DType dtype, int64_t i) {
  if (dtype == DType::kBFloat16) return __bfloat162float(static_cast<const __nv_bfloat16*>(array)[i]);
  if (dtype == DType::kFloat16) return __half2float(static_cast<const __half*>(array)[i]);
  return static_cast<const float*>(array)[i];
}

__device__ inline void store_value(void* array, DType dtype, int64_t i, float value) {
  if (dtype == DType::kBFloat16) {
    static_cast<__nv_bfloat16*>(array)[i] = __float2bfloat16(value);
  } else if (dtype == DType::kFloat16) {
    static_cast<__half*>(array)[i] = __float2half(value);
  } else {
    static_cast<float*>(array)[i] = value;
  }
}

// Packs two floats into a word of bf16 or fp16.
__device__ inline uint32_t pack_pair(DType dtype, float low, float high) {
  uint32_t pair;
  if (dtype == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ inline float2 unpack_pair(DType dtype, uint32_t pair) {
  if (dtype == DType::kBFloat16) return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  return __half22float2(reinterpret_cast<const __half2&>(pair));
}

// Pair `i` of an aligned array.
__device__ inline float2 load_pair(const void* array, DType dtype, int64_t i) {
  if (dtype == DType::kFloat32) return static_cast<const float2*>(array)[i];
  return unpack_pair(dtype, static_cast<const uint32_t*>(array)[i]);
}

__device__ inline void store_pair(void* array, DType dtype, int64_t i, float2 pair) {
  if (dtype == DType::kFloat32) {
    static_cast<float2*>(array)[i] = pair;
  } else {
    static_cast<uint32_t*>(array)[i] = pack_pair(dtype, pair.x, pair.y);
  }
}

// Rounds a positive number up to a bf16 number.
__device__ inline float up_to_bf16(float scale) {
  return __uint_as_float((__float_as_uint(scale) + 0xffff) & ~0xffff);
}

template <typename T, int kCount>
struct alignas(16) Vector {
  T at[kCount];
};

// `source` is 16-byte aligned.
template <int kCount>
__device__ void load_values(const void* source, DType dtype, float (&values)[kCount]) {
  if (dtype == DType::kFloat32) {
    const auto floats = *static_cast<const Vector<float, kCount>*>(source);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = floats.at[i];
    return;
  }
  const auto pairs = *static_cast<const Vector<uint32_t, kCount / 2>*>(source);
  const auto unpack_as = [&](DType known) {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float2 pair = unpack_pair(known, pairs.at[i]);
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  };
  dtype == DType::kBFloat16 ? unpack_as(DType::kBFloat16) : unpack_as(DType::kFloat16);
}

// `target` is 16-byte aligned.
__device__ inline void store_values(void* target, DType dtype, const float (&values)[8]) {
  const auto store_as = [&](DType known) {
    *static_cast<uint4*>(target) = {
        pack_pair(known, values[0], values[1]), pack_pair(known, values[2], values[3]),
        pack_pair(known, values[4], values[5]), pack_pair(known, values[6], values[7])};
  };
  if (dtype == DType::kBFloat16) {
    store_as(DType::kBFloat16);
  } else if (dtype == DType::kFloat16) {
    store_as(DType::kFloat16);
  } else {
    static_cast<float4*>(target)[0] = {values[0], values[1], values[2], values[3]};
    static_cast<float4*>(target)[1] = {values[4], values[5], values[6], values[7]};
  }
}

}  // namespace narrowcast
