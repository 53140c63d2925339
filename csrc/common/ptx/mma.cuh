// The warp-wide matrix multiply that every GPU from sm_80 on has.
#pragma once

#include "common/types.h"

namespace narrowcast {

// sums[16, 8] += a[16, 16] x b[8, 16]^T
template <DType kDType>
__device__ void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define NC_MMA(TYPE)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kDType == DType::kBFloat16) {
    NC_MMA("bf16");
  } else {
    NC_MMA("f16");
  }
#undef NC_MMA
}

}  // namespace narrowcast
