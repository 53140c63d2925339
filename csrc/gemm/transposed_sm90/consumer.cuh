// The consumers: a warp takes one run of 32 along K, and a warpgroup's four runs are the rows of two wgmmas.
//
// The sum runs over N, so an operand's pair must be the same column of two neighbouring rows. A transposing
// ldmatrix gives just that: lane (g, q) gets the g-th 16 bits of rows 2 q and 2 q + 1, which are a strand of
// each (common/codes.cuh), or two FP8 codes. They dequantize as two strands of one row do, but with a scale
// each.
#pragma once

#include "common/dequant.cuh"
#include "common/ptx/wgmma_rs.cuh"
#include "gemm/transposed_sm90/block.cuh"

namespace narrowcast {

template <typename Format, DType kDType>
class Consumer {
  // A row's global scale lies inside this sum, so NVFP4 is FP4 under the product of its two scales.
  static constexpr bool kIsNvfp4 = kHasGlobalScale<Format>;
  using Dequant = Dequantizer<std::conditional_t<kIsNvfp4, Fp4E2M1, Format>, kDType, true>;
  using Scales = Dequant::Scales[kIsNvfp4 ? 2 : 1];  // of a run's groups
  using Operands = uint32_t[2][2][4];                // of half a stage: [16 of N][wgmma][register]
  static constexpr int kRowBytes = Stage<Format>::kRowBytes;

 public:
  __device__ Consumer(const Parameters& p, Shared<Format>& shared, int warp)
      : p_(p), shared_(shared), pipeline_(shared.pipeline(p)), warp_(warp) {}

  __device__ __forceinline__ void run(const Tile& tile) {
    const int first_k = tile.first_n + warp_ * kRun;
    wgmma::RsSums sums[2] = {};
    wgmma::pin(sums[0]), wgmma::pin(sums[1]);
    wgmma::with_width<kBoxM, kTileM, kBoxM>(
        tile.m, [&](auto width) { multiply<width.value>(min(first_k, p_.gemm.k - 1), sums); });
    if (first_k < p_.gemm.k) store(tile, first_k, sums);
  }

 private:
  // Where in its run a lane's j-th column is.
  __device__ static int column_of(int j) {
    const int g = lane_id() / 4;
    return Format::kBits == 8 ? j / 2 * 16 + 2 * g + j % 2 : 8 * j + g;
  }

  template <int kColumns>
  __device__ __forceinline__ void multiply(int first_k, wgmma::RsSums (&sums)[2]) {
    const ScaleLayout& layout = p_.gemm.scale_layout;
    const int word = (first_k >> layout.log_columns) % kScaleChunkWords;
    const uint32_t bytes = scale_selector(layout.half_columns, first_k & layout.half_columns);
#pragma unroll 1
    for (int step = 0; step < p_.steps; ++step, pipeline_.advance()) {
      const Stage<Format>& stage = shared_.stages[pipeline_.index()];
      pipeline_.wait_until_full();
      const auto& chunks = stage.scales[warp_ / 4];
      Scales scales;
      if constexpr (kIsNvfp4) {
        const float2 first = nvfp4_scales(chunks[2 * lane_id()]),
                     second = nvfp4_scales(chunks[2 * lane_id() + 1]);
        scales[0] = Dequant::prepare(first.x, second.x), scales[1] = Dequant::prepare(first.y, second.y);
      } else {
        float stored[2];
#pragma unroll
        for (int i = 0; i < 2; ++i)
          stored[i] = select_scale<Format>(__float_as_uint(chunks[2 * lane_id() + i][word]), bytes);
        if (kHasZeroPoint<Format> && layout.needs_correction()) correct_scales(stored, first_k);
        scales[0] = Dequant::prepare(stored[0], stored[1]);
      }
      const uint64_t tokens = wgmma::descriptor(stage.tokens);
      // The second half is dequantized while the first is multiplied, and the first while the other
      // consumer's are.
      Operands operands[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        dequantize(stage, half, scales, operands[half]);
        wgmma::begin();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          wgmma::multiply_rs<Dequant::kDType, kColumns>(sums[i % 2], operands[half][i / 2][i % 2],
                                                        tokens + (2 * half + i / 2) * wgmma::kNextK);
        }
        wgmma::commit();
      }
      wgmma::wait<0>();
      pipeline_.empty().arrive();
    }
    wgmma::pin(sums[0]), wgmma::pin(sums[1]);
  }

  __device__ void correct_scales(float (&stored)[2], int first_k) const {
    const ScaleLayout& layout = p_.gemm.scale_layout;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto& chunk = shared_.zeros[pipeline_.index()][warp_ / 4][2 * lane_id() + i];
      const uint32_t zeros =
          layout.zeros_at ? chunk[offset_in_zeros_chunk(first_k, layout) / sizeof(float)] : 0;
      stored[i] = correct_scale(stored[i], layout, zeros, first_k);
    }
  }

  // The scales of this warp's run.
  __device__ float2 nvfp4_scales(const float (&chunk)[kScaleChunkWords]) const {
    const float2 scales = Fp8E4M3::decode_pair(reinterpret_cast<const uint16_t*>(chunk)[warp_ % 4]);
    const float factor = Nvfp4::multiplier(chunk[2]);
    return {scales.x * factor, scales.y * factor};
  }

  // Lane i has the `scales` of rows 2 i and 2 i + 1 of the stage.
  __device__ __forceinline__ void dequantize(const Stage<Format>& stage, int half, const Scales& scales,
                                             Operands& operands) const {
    const int run = warp_ % 4;
    const auto load_piece = [&](int piece, uint32_t (&words)[4]) {
      const uint32_t offset = (half * kWarpSize + lane_id()) * kRowBytes + 16 * piece;
      load_matrices_transposed(
          shared_address(stage.codes[warp_ / 4]) + TensorMap::swizzled(offset, kRowBytes), words);
    };
    uint32_t first[4], second[4] = {};
    load_piece(Format::kBits == 8 ? 2 * run : InterleavedRun<Format>::first_piece(run), first);
    if (Format::kBits > 4)
      load_piece(Format::kBits == 8 ? 2 * run + 1 : InterleavedRun<Format>::third_piece(run), second);
#pragma unroll
    for (int eight = 0; eight < 4; ++eight) {
      typename Dequant::Scales own;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        if (j == 0 || (kIsNvfp4 && j == 2))
          own = Dequant::from_lane(scales[kIsNvfp4 ? j / 2 : 0], 16 * half + 4 * eight + lane_id() % 4,
                                   kWarpSize);
        const CodePair codes =
            Format::kBits == 8
                ? CodePair{__byte_perm(j < 2 ? first[eight] : second[eight], 0, j % 2 ? 0x4341 : 0x4240), 0}
                : Strands<Format>{first[eight], second[eight], run % 2}.pair(j);
        uint32_t& operand = operands[eight / 2][j / 2][eight % 2 * 2 + j % 2];
        operand = Dequant::convert(codes, own);
        asm volatile("" : "+r"(operand));  // or the compiler sinks this among the multiplies
      }
    }
  }

  // The sums are [K, M]. They are transposed in shared memory, so that a quad stores a token's whole run.
  __device__ __forceinline__ void store(const Tile& tile, int first_k, const wgmma::RsSums (&sums)[2]) {
    const typename Dequant::OutputScale rescale(1, 0);
    StoreBuffer& buffer = shared_.store_buffers[warp_];
    const int g = lane_id() / 4, q = lane_id() % 4;
    auto* output =
        static_cast<uint16_t*>(p_.gemm.output) + int64_t(tile.first_m + g) * p_.gemm.k + first_k + 8 * q;
#pragma unroll
    for (int first = 0; first < kTileM; first += 8) {
      if (first >= tile.m) break;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* two = sums[j / 2] + first / 2 + j % 2 * 2;
        const uint32_t pair = pack_pair(Dequant::kDType, rescale(two[0]), rescale(two[1]));
        buffer[2 * q][column_of(j)] = pair, buffer[2 * q + 1][column_of(j)] = pair >> 16;
      }
      __syncwarp();
      if (first + g < tile.m)
        *reinterpret_cast<uint4*>(output + int64_t(first) * p_.gemm.k) =
            reinterpret_cast<uint4*>(buffer[g])[q];
      __syncwarp();
    }
  }

  const Parameters& p_;
  Shared<Format>& shared_;
  Pipeline pipeline_;
  const int warp_;
};

}  // namespace narrowcast
