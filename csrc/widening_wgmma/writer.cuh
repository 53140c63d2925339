// Scales a warp's sums and writes them out, with no barrier, so that other warps multiply meanwhile.
// A lane's sums come in fours: its two features by two tokens, out of every eight.
#pragma once

#include "common/gate.cuh"
#include "common/tiles.cuh"
#include "widening_wgmma/stage.cuh"

namespace narrowcast {

template <typename Widen>
class Writer {
 public:
  // There are no registers to hold a scale and a bias while a tile is multiplied, so they wait in L1.
  __device__ static void prefetch_for(const Gemm& gemm, const Tile& tile, int warp) {
    const int feature = feature_of(gemm, tile, warp, lane_id() % 2);
    if (!Widen::kScaled) prefetch_to_l1(gemm.scales_of(tile.group, feature));
    if (gemm.bias) prefetch_to_l1(gemm.bias_of(tile.group, feature));
  }

  __device__ Writer(const Gemm& gemm, const Tile& tile, int warp)
      : gate_(gemm.gate),
        finish_{finish_of(gemm, tile, warp, 0), finish_of(gemm, tile, warp, 1)},
        row_bytes_(2 * gemm.outputs()) {
    const int feature = tile.first_feature + warp * kWarpRows + lane_id() / 4 * 2;
    first_ = static_cast<char*>(gemm.output) + int64_t(tile.first_token) * row_bytes_ +
             (gate_.partner ? feature : 2 * feature);
    tokens_ = feature < gemm.features ? tile.tokens : 0;
  }

  // Writes fours `first` to `end` from the first kFours of `sums`, which it uses up.
  template <int kFours>
  __device__ void write(int first, int end, float* sums) const {
    const int first_token = 8 * first + lane_id() % 4 * 2;
    int tokens = min(tokens_, 8 * end) - first_token;
    char* target = first_ + uint64_t(first_token) * row_bytes_;
    const auto finished = [&](int i, int row) { return finish_[row](sums[i / 2 * 4 + 2 * row + i % 2]); };
    // Left to itself, the compiler spends four times the code on a branch and 64-bit arithmetic.
#define NC_STORE(TYPE, I, VALUE)                                                            \
  asm volatile(                                                                             \
      "{ .reg .pred p; .reg .b64 at; setp.lt.s32 p, %0, %1; mad.wide.u32 at, %0, %2, %3;\n" \
      "  @p st.global." TYPE " [at], %4; }" ::"r"(I / 2 * 8 + I % 2),                       \
      "r"(tokens), "r"(row_bytes_), "l"(target), "r"(VALUE))
    const int swapped = lane_id() & 16;  // see feature_in_warp
    if (gate_.partner == 0) {
#pragma unroll
      for (int i = 0; i < 2 * kFours; ++i) {
        if (i % 4 == 0 && first + i / 2 >= end) break;
        const uint32_t pair = pack_pair(Widen::kDType, finished(i, 0), finished(i, 1));
        NC_STORE("b32", i, __funnelshift_l(pair, pair, swapped));
      }
      return;
    }
    // Unrolled, the gates would be too much code. So the sums move down the registers.
    constexpr int kAtOnce = kFours > 8 ? 2 : 1;
#pragma unroll 1
    for (; first < end;
         first += kAtOnce, tokens -= 8 * kAtOnce, target += 8 * kAtOnce * uint64_t(row_bytes_)) {
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const float a = finished(i, 0), b = finished(i, 1);
        NC_STORE("b16", i, pack_pair(Widen::kDType, apply_gate(gate_, swapped ? b : a, swapped ? a : b), 0));
      }
#pragma unroll
      for (int i = 4 * kAtOnce; i < 4 * kFours; ++i) sums[i - 4 * kAtOnce] = sums[i];
    }
#undef NC_STORE
  }

 private:
  __device__ static int feature_of(const Gemm& gemm, const Tile& tile, int warp, int row) {
    return min(tile.first_feature + warp * kWarpRows + feature_in_warp(lane_id() / 4, row),
               gemm.features - 1);
  }

  __device__ static Widen::Finish finish_of(const Gemm& gemm, const Tile& tile, int warp, int row) {
    const int feature = feature_of(gemm, tile, warp, row);
    return {Widen::kScaled ? 1 : __ldg(gemm.scales_of(tile.group, feature)),
            gemm.bias ? unpack_pair(Widen::kDType, __ldg(gemm.bias_of(tile.group, feature))).x : 0};
  }

  const Gate& gate_;
  const Widen::Finish finish_[2];
  const uint32_t row_bytes_;
  char* first_;
  int tokens_;
};

}  // namespace narrowcast
