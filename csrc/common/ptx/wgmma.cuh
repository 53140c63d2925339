// Hopper's warpgroup matrix multiply: sums[64, N] += a[64, 32] x b[N, 32]^T, with E4M3 operands in shared
// memory. Thread t holds rows 16 (t / 32) + t % 32 / 4 and 8 below it; sums[4 j + 2 r + c] is its row r and
// column 8 j + 2 (t % 4) + c.
#pragma once

#include "common/ptx/tma.cuh"
#include "common/ptx/warpgroup.cuh"

namespace narrowcast::wgmma {

constexpr int kRows = 64;
constexpr int kK = 32;
constexpr int kMaxColumns = 256;
constexpr int kColumnStep = 16;

template <int kColumns>
using Sums = float[kRows * kColumns / kWarpgroupSize];

// The matrix descriptor of rows of 128 swizzled bytes, as a TensorMap loads them.
__device__ inline uint64_t descriptor(const void* rows) {
  constexpr uint64_t kEightRows = 8 * TensorMap::kRowBytes, kSwizzle128 = 1;
  return (shared_address(rows) & 0x3ffff) >> 4 | kEightRows >> 4 << 32 | kSwizzle128 << 62;
}

// Added to a descriptor, advances it by one instruction along K.
constexpr uint64_t kNextK = kK >> 4;

__device__ inline void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the last `kPending` committed batches are done.
template <int kPending>
__device__ void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the readers of `sums` behind the wait, since the compiler does not know that wgmma is asynchronous.
template <int kCount>
__device__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kColumns>
__device__ void multiply(float* sums, uint64_t a, uint64_t b, int accumulate);

// The instruction names each register, so each width is spelt out: NC_SUMS_N calls X(first sum, eight operand
// numbers) for all but the first eight of its N / 2 sums. Operands 0 to 2 are `a`, `b` and `accumulate`.
// clang-format off
#define NC_SUMS_16(X)
#define NC_SUMS_32(X) NC_SUMS_16(X) X(8, 11, 12, 13, 14, 15, 16, 17, 18)
#define NC_SUMS_48(X) NC_SUMS_32(X) X(16, 19, 20, 21, 22, 23, 24, 25, 26)
#define NC_SUMS_64(X) NC_SUMS_48(X) X(24, 27, 28, 29, 30, 31, 32, 33, 34)
#define NC_SUMS_80(X) NC_SUMS_64(X) X(32, 35, 36, 37, 38, 39, 40, 41, 42)
#define NC_SUMS_96(X) NC_SUMS_80(X) X(40, 43, 44, 45, 46, 47, 48, 49, 50)
#define NC_SUMS_112(X) NC_SUMS_96(X) X(48, 51, 52, 53, 54, 55, 56, 57, 58)
#define NC_SUMS_128(X) NC_SUMS_112(X) X(56, 59, 60, 61, 62, 63, 64, 65, 66)
#define NC_SUMS_144(X) NC_SUMS_128(X) X(64, 67, 68, 69, 70, 71, 72, 73, 74)
#define NC_SUMS_160(X) NC_SUMS_144(X) X(72, 75, 76, 77, 78, 79, 80, 81, 82)
#define NC_SUMS_176(X) NC_SUMS_160(X) X(80, 83, 84, 85, 86, 87, 88, 89, 90)
#define NC_SUMS_192(X) NC_SUMS_176(X) X(88, 91, 92, 93, 94, 95, 96, 97, 98)
#define NC_SUMS_208(X) NC_SUMS_192(X) X(96, 99, 100, 101, 102, 103, 104, 105, 106)
#define NC_SUMS_224(X) NC_SUMS_208(X) X(104, 107, 108, 109, 110, 111, 112, 113, 114)
#define NC_SUMS_240(X) NC_SUMS_224(X) X(112, 115, 116, 117, 118, 119, 120, 121, 122)
#define NC_SUMS_256(X) NC_SUMS_240(X) X(120, 123, 124, 125, 126, 127, 128, 129, 130)
#define NC_NAMES(i, a, b, c, d, e, f, g, h) ", %" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define NC_OPERANDS(i, ...) , "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                              "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define NC_MULTIPLY(N)                                                                             \
  template <>                                                                                      \
  __device__ inline void multiply<N>(float* sums, uint64_t a, uint64_t b, int accumulate) {        \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0;\n"                                         \
                 "  wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 "                     \
                 "  {%3, %4, %5, %6, %7, %8, %9, %10" NC_SUMS_##N(NC_NAMES) "}, %0, %1, p, 1, 1; }" \
                 : "+l"(a), "+l"(b), "+r"(accumulate) NC_OPERANDS(0, ) NC_SUMS_##N(NC_OPERANDS));  \
  }
NC_MULTIPLY(16) NC_MULTIPLY(32) NC_MULTIPLY(48) NC_MULTIPLY(64) NC_MULTIPLY(80) NC_MULTIPLY(96)
NC_MULTIPLY(112) NC_MULTIPLY(128) NC_MULTIPLY(144) NC_MULTIPLY(160) NC_MULTIPLY(176) NC_MULTIPLY(192)
NC_MULTIPLY(208) NC_MULTIPLY(224) NC_MULTIPLY(240) NC_MULTIPLY(256)
static_assert(kMaxColumns == 256, "each width needs its NC_MULTIPLY");
// clang-format on

// Calls `function` with the narrowest width, as an integral constant, that covers `columns`.
template <int kMin = kColumnStep, int kMax = kMaxColumns, typename Function>
__device__ __forceinline__ void with_width(int columns, Function function) {
  if constexpr (kMin == kMax) {
    function(std::integral_constant<int, kMax>{});
  } else {
    constexpr int kMiddle = (kMin + kMax) / (2 * kColumnStep) * kColumnStep;
    columns <= kMiddle ? with_width<kMin, kMiddle>(columns, function)
                       : with_width<kMiddle + kColumnStep, kMax>(columns, function);
  }
}

}  // namespace narrowcast::wgmma
