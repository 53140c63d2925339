// wgmma with `a` in registers (RS): sums[64, N] += a[64, 16] x b[N, 16]^T, in bf16 or fp16. The sums are laid
// out as in wgmma.cuh, and `a` as for mma.sync.
#pragma once

#include "common/ptx/wgmma.cuh"

namespace narrowcast::wgmma {

constexpr int kMaxRsColumns = 128;

using RsSums = Sums<kMaxRsColumns>;

// clang-format off
#define NC_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NC_32 NC_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NC_48 NC_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NC_64 NC_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NC_80 NC_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NC_96 NC_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NC_112 NC_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NC_128 NC_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NC_EIGHT(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                    "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define NC_WIDTH(N, TYPE)                                                                        \
  if constexpr (kColumns == N)                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE                 \
                 " {" NC_##N "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 0;"                         \
                 : NC_EIGHT(0), NC_EIGHT(8), NC_EIGHT(16), NC_EIGHT(24),                         \
                   NC_EIGHT(32), NC_EIGHT(40), NC_EIGHT(48), NC_EIGHT(56)                        \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
#define NC_WIDTHS(TYPE) NC_WIDTH(16, TYPE) NC_WIDTH(32, TYPE) NC_WIDTH(48, TYPE) NC_WIDTH(64, TYPE) \
                        NC_WIDTH(80, TYPE) NC_WIDTH(96, TYPE) NC_WIDTH(112, TYPE) NC_WIDTH(128, TYPE)
// clang-format on

template <DType kDType, int kColumns>
__device__ __forceinline__ void multiply_rs(RsSums& sums, const uint32_t (&a)[4], uint64_t b) {
  if constexpr (kDType == DType::kBFloat16) {
    NC_WIDTHS("bf16")
  } else {
    NC_WIDTHS("f16")
  }
}

}  // namespace narrowcast::wgmma
