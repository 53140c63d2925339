// The consumer with fast accumulation: a warpgroup multiplies 64 of N by all of a tile's M.
//
// The operands are swapped: the tokens are wgmma's B, whose width is variable. A tile then costs what its
// tokens need, in steps of 16, so one kernel serves both a single token and thousands. The sums stay in the
// tensor cores, which keep about 14 bits of them, and are scaled in the epilogue.
#pragma once

#include "gemm/fp8_sm90/consumer.cuh"
#include "gemm/fp8_sm90/split_k.cuh"

namespace narrowcast {

// Which epilogue runs. Fixing it keeps a kernel under 64 KB of code, beyond which a call takes microseconds
// longer.
template <bool kIsGated, DType kDType>
struct FixedOutput {
  static constexpr bool kGated = kIsGated;
  __device__ static DType dtype(const Gemm&) { return kDType; }
};

// One kernel for both dtypes, which halves the build and costs an instruction for each pair of outputs.
template <bool kIsGated>
struct AnyDType {
  static constexpr bool kGated = kIsGated;
  __device__ static DType dtype(const Gemm& gemm) { return gemm.dtype; }
};

template <typename Mainloop, typename Output>
class FastConsumer {
 public:
  static constexpr int kWarpgroups = 2, kRegisters = 216, kProducerRegisters = 72;
  static constexpr int kStepM = Mainloop::kStepM, kWeightBits = Mainloop::kWeightBits;
  static constexpr bool kRagged = Mainloop::kRagged, kStagesScales = Mainloop::kStagesScales;
  static constexpr KSplit kSplit = Mainloop::kSplit;
  static constexpr bool kSharesRows = kSplit == KSplit::kConsumers;

  static int tile_n(const Fp8Tiling& tiling) { return (kSharesRows ? 1 : tiling.consumers) * wgmma::kRows; }
  static int store_box_n(const Gemm& gemm) { return wgmma::kRows >> gemm.gated(); }

  __device__ FastConsumer(const Parameters& p, Shared<kWarpgroups>& shared, int consumer)
      : p_(p),
        shared_(shared),
        mainloop_(p, shared.pipeline(p), consumer),
        epilogue_(p, shared.store_buffers[consumer], consumer),
        consumer_(consumer) {}

  __device__ __forceinline__ void run() {
    bool in_tail = kSplit == KSplit::kBlocks && p_.starts_in_tail();
    for (Tile tile; (tile = next_tile(shared_.tiles, mainloop_.pipeline)).m > 0; in_tail = false) {
      fetch_scales(tile);  // the multiplying hides the latency of these loads
      mainloop_.run(tile, p_.steps_of<kRagged>(tile, in_tail), sums_, weight_scales_);
      if constexpr (kSharesRows)
        store(tile, ConsumerReduction(shared_.stages, consumer_));
      else
        store(tile, TailReduction(p_, in_tail));
    }
  }

 private:
  static constexpr int kMaxTileM = Mainloop::kMaxTileM;

  __device__ void fetch_scales(const Tile& tile) {
    const Gemm& gemm = p_.gemm;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = thread_in_consumer() + i * kWarpgroupSize;
      const int n = n_of(gemm, tile, upper_row<kSplit>() + 8 * i);
      token_scales_[i] = token < tile.m ? __ldg(gemm.token_scales + tile.first_m + token) : 0;
      // Not through the read-only cache, since this kernel may have written them.
      if (!kStagesScales) weight_scales_[i] = __ldca(gemm.scales_of(tile.group, n));
      bias_bits_[i] = gemm.bias ? __ldca(gemm.bias_of(tile.group, n)) : 0;
    }
  }

  // The epilogue. The sums are [N, M], so stmatrix transposes them.
  template <typename Reduction>
  __device__ __forceinline__ void store(const Tile& tile, const Reduction& reduction) {
    reduction.exchange(tile.m, sums_, weight_scales_);
    constexpr bool kGated = Output::kGated;
    constexpr int kOutputs = kGated ? 1 : 2;  // that a lane has of each token
    constexpr int kRowBytes = kOutputs * TensorMap::kRowBytes / 2;
    const DType dtype = Output::dtype(p_.gemm);
    const float2 bias = unpack_pair(dtype, bias_bits_[0] | bias_bits_[1] << 16);
    float* const column_terms = shared_.column_terms[consumer_];
    column_terms[thread_in_consumer()] = token_scales_[0] * Mainloop::kUnit;
    column_terms[thread_in_consumer() + kWarpgroupSize] = token_scales_[1] * Mainloop::kUnit;
    const int matrix = lane_id() / 8, row = matrix / kOutputs * 8 + lane_id() % 8;
    const int piece = thread_in_consumer() / kWarpSize * kOutputs + matrix % kOutputs;
#pragma unroll
    for (int first = 0; first < kMaxTileM; first += kStoreBoxM) {
      if (first >= tile.m) break;
      if (!reduction.owns(first)) continue;
      BoxSums box;
      take_box(sums_, first, weight_scales_, box);
      reduction.add_others(first, box);
      uint8_t* const target =
          epilogue_.take_buffer() + TensorMap::swizzled(row * kRowBytes + piece * 16, kRowBytes);
      uint32_t matrices[kStoreBoxM / 32 * kOutputs][4];
#pragma unroll
      for (int m = 0; m < kStoreBoxM / 8 * kOutputs; ++m) {
        const int token = first + m / kOutputs * 8;
        const float2 scales = reinterpret_cast<const float2*>(column_terms + token)[lane_id() % 4];
        const auto value = [&](int i, int column) {
          return fmaf(box[(token - first) / 2 + 2 * i + column], column ? scales.y : scales.x,
                      i ? bias.y : bias.x);
        };
        const auto output = [&](int column) {
          return kGated ? activate(p_.gemm.activation, value(0, column), value(1, column))
                        : value(m % 2, column);
        };
        matrices[m / 4][m % 4] = pack_pair(dtype, output(0), output(1));
      }
#pragma unroll
      for (int i = 0; i < kStoreBoxM / 32 * kOutputs; ++i) {
        store_matrices<true>(target + i * 32 / kOutputs * kRowBytes, matrices[i]);
      }
      epilogue_.send((tile.first_n + (kSharesRows ? 0 : consumer_ * wgmma::kRows)) >> kGated,
                     tile.first_m + first, tile.m - first);
    }
  }

  const Parameters& p_;
  Shared<kWarpgroups>& shared_;
  Mainloop mainloop_;
  EpilogueStore epilogue_;
  const int consumer_;
  wgmma::Sums<kMaxTileM> sums_ = {};
  float token_scales_[2], weight_scales_[2];
  uint32_t bias_bits_[2];
};

}  // namespace narrowcast
