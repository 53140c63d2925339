// Hopper's warpgroup matrix multiply: sums[64, N] += a[64, 32] x b[N, 32]^T, with E4M3 operands, `b` in
// shared memory. Thread t holds rows 16 (t / 32) + t % 32 / 4 and 8 below it; sums[4 j + 2 r + c] is its row
// r and column 8 j + 2 (t % 4) + c.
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

// Keeps the computing of `a` ahead of the wgmmas, among which the compiler would otherwise sink it.
__device__ inline void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)); }

template <int kColumns>
__device__ void multiply(float* sums, uint64_t a, uint64_t b, int accumulate);

// With `a` in registers. Its word 2 h + r is row r of this thread, and the 4 columns from 16 h + 4 (t % 4)
// on.
template <int kColumns>
__device__ void multiply(float* sums, uint4 a, uint64_t b, int accumulate);

// The instruction names each register, so each width is spelt out: NC_SUMS_N calls X(eight operand numbers)
// for all but the first eight of its N / 2 sums. NC_MULTIPLY takes N and the numbers of the other operands.
// clang-format off
#define NC_SUMS_16(X)
#define NC_SUMS_32(X) NC_SUMS_16(X) X(8, 9, 10, 11, 12, 13, 14, 15)
#define NC_SUMS_48(X) NC_SUMS_32(X) X(16, 17, 18, 19, 20, 21, 22, 23)
#define NC_SUMS_64(X) NC_SUMS_48(X) X(24, 25, 26, 27, 28, 29, 30, 31)
#define NC_SUMS_80(X) NC_SUMS_64(X) X(32, 33, 34, 35, 36, 37, 38, 39)
#define NC_SUMS_96(X) NC_SUMS_80(X) X(40, 41, 42, 43, 44, 45, 46, 47)
#define NC_SUMS_112(X) NC_SUMS_96(X) X(48, 49, 50, 51, 52, 53, 54, 55)
#define NC_SUMS_128(X) NC_SUMS_112(X) X(56, 57, 58, 59, 60, 61, 62, 63)
#define NC_SUMS_144(X) NC_SUMS_128(X) X(64, 65, 66, 67, 68, 69, 70, 71)
#define NC_SUMS_160(X) NC_SUMS_144(X) X(72, 73, 74, 75, 76, 77, 78, 79)
#define NC_SUMS_176(X) NC_SUMS_160(X) X(80, 81, 82, 83, 84, 85, 86, 87)
#define NC_SUMS_192(X) NC_SUMS_176(X) X(88, 89, 90, 91, 92, 93, 94, 95)
#define NC_SUMS_208(X) NC_SUMS_192(X) X(96, 97, 98, 99, 100, 101, 102, 103)
#define NC_SUMS_224(X) NC_SUMS_208(X) X(104, 105, 106, 107, 108, 109, 110, 111)
#define NC_SUMS_240(X) NC_SUMS_224(X) X(112, 113, 114, 115, 116, 117, 118, 119)
#define NC_SUMS_256(X) NC_SUMS_240(X) X(120, 121, 122, 123, 124, 125, 126, 127)
#define NC_NAMES(a, b, c, d, e, f, g, h) ", %" #a ", %" #b ", %" #c ", %" #d ", %" #e ", %" #f ", %" #g ", %" #h
#define NC_EIGHT_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                         "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define NC_OPERANDS(i, ...) , NC_EIGHT_SUMS(i)
#define NC_WGMMA(N, A, B, ACCUMULATE, ...)                                                              \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0;\n"                                  \
               "  wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 "                            \
               "  {%0, %1, %2, %3, %4, %5, %6, %7" NC_SUMS_##N(NC_NAMES) "}, " A ", %" #B ", p, 1, 1; }" \
               : NC_EIGHT_SUMS(0) NC_SUMS_##N(NC_OPERANDS) : "l"(b), "r"(accumulate), __VA_ARGS__)
#define NC_MULTIPLY(N, B, ACCUMULATE, A0, A1, A2, A3)                                                   \
  template <>                                                                                           \
  __device__ inline void multiply<N>(float* sums, uint64_t a, uint64_t b, int accumulate) {             \
    NC_WGMMA(N, "%" #A0, B, ACCUMULATE, "l"(a));                                                        \
  }                                                                                                     \
  template <>                                                                                           \
  __device__ inline void multiply<N>(float* sums, uint4 a, uint64_t b, int accumulate) {                \
    NC_WGMMA(N, "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}", B, ACCUMULATE,                              \
             "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w));                                                   \
  }
NC_MULTIPLY(16, 8, 9, 10, 11, 12, 13)
NC_MULTIPLY(32, 16, 17, 18, 19, 20, 21)
NC_MULTIPLY(48, 24, 25, 26, 27, 28, 29)
NC_MULTIPLY(64, 32, 33, 34, 35, 36, 37)
NC_MULTIPLY(80, 40, 41, 42, 43, 44, 45)
NC_MULTIPLY(96, 48, 49, 50, 51, 52, 53)
NC_MULTIPLY(112, 56, 57, 58, 59, 60, 61)
NC_MULTIPLY(128, 64, 65, 66, 67, 68, 69)
NC_MULTIPLY(144, 72, 73, 74, 75, 76, 77)
NC_MULTIPLY(160, 80, 81, 82, 83, 84, 85)
NC_MULTIPLY(176, 88, 89, 90, 91, 92, 93)
NC_MULTIPLY(192, 96, 97, 98, 99, 100, 101)
NC_MULTIPLY(208, 104, 105, 106, 107, 108, 109)
NC_MULTIPLY(224, 112, 113, 114, 115, 116, 117)
NC_MULTIPLY(240, 120, 121, 122, 123, 124, 125)
NC_MULTIPLY(256, 128, 129, 130, 131, 132, 133)
static_assert(kMaxColumns == 256, "each width needs its NC_MULTIPLY");
// clang-format on

// Calls `function` with the narrowest width, as an integral constant, that covers `columns`.
template <int kMin = kColumnStep, int kMax = kMaxColumns, int kBy = kColumnStep, typename Function>
__device__ __forceinline__ void with_width(int columns, Function function) {
  if constexpr (kMin == kMax) {
    function(std::integral_constant<int, kMax>{});
  } else {
    constexpr int kMiddle = (kMin + kMax) / (2 * kBy) * kBy;
    columns <= kMiddle ? with_width<kMin, kMiddle, kBy>(columns, function)
                       : with_width<kMiddle + kBy, kMax, kBy>(columns, function);
  }
}

}  // namespace narrowcast::wgmma
