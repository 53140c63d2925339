// A consumer warpgroup multiplies 64 features of each stage by the stage's tokens.
#pragma once

#include "fp8_gemm/epilogue.cuh"

namespace narrowcast {

// A block writes into its partner's stages too, so a lane of each warp releases a stage in each block. If
// promoting, all lanes read their own block's stage, and all release it.
template <bool kPromotes>
__device__ int releases_per_stage(const Parameters& p) {
  return p.tiling.consumers * 4 * (p.tiling.cluster_size + (kPromotes ? kWarpSize - 1 : 0));
}

template <bool kPromotes>
__device__ void release(const Parameters& p, Barrier& empty) {
  if (kPromotes || lane_id() == 0) empty.arrive();
  if (p.paired() && lane_id() == 0) empty.arrive_in_block(p.rank() ^ 1);
}

// Read by a lane that will release the stage, since the producer waits for no other.
__device__ inline Tile read_tile(const Tile& shared) {
  const Tile read = lane_id() == 0 ? shared : Tile{};
  const auto share = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
  return {share(read.group), share(read.first_feature), share(read.first_token), share(read.tokens)};
}

template <int kTokens>
__device__ __forceinline__ void start_stage(const Parameters& p, const Ring& ring, int consumer, float* sums,
                                            bool adds) {
  // The shuffle shows the compiler that the warp agrees, which keeps the descriptions in uniform registers.
  const uint64_t stage = wgmma::describe(ring.first_stage()) + __shfl_sync(kWholeWarp, ring.offset() / 16, 0);
  const uint64_t weights = stage + consumer * kConsumerBytes / 16, tokens = stage + p.tokens_offset / 16;
  ring.wait_until_full();
  wgmma::begin();
#pragma unroll
  for (int k = 0; k < kStep / wgmma::kDepth; ++k) {
    wgmma::multiply<kTokens>(sums, weights + k * wgmma::kNextDepth, tokens + k * wgmma::kNextDepth,
                             k > 0 || adds);
  }
  wgmma::commit();
}

// The sums stay in the tensor cores, which keep about 14 bits of them.
template <int kTokens>
__device__ __forceinline__ void multiply_fast(const Parameters& p, Ring& ring, int consumer,
                                              wgmma::Sums<kMostTokens<false>>& sums) {
#pragma unroll 1
  for (int step = 0; step < p.steps; ++step, ring.advance()) {
    start_stage<kTokens>(p, ring, consumer, sums, step > 0);
    wgmma::wait<1>();  // the tensor cores keep this stage's work while the last one is handed back
    if (step > 0) release<false>(p, ring.previous_empty());
  }
  wgmma::wait<0>();
  wgmma::pin(sums);
  release<false>(p, ring.previous_empty());
}

// Each stage's sums are scaled and added in fp32, while the other consumer has the tensor cores.
template <int kTokens, bool kGated>
__device__ __forceinline__ void multiply_promoting(const Parameters& p, Ring& ring, int consumer,
                                                   const Tile& tile, wgmma::Sums<kMostTokens<true>>& sums) {
  const float* const rows[] = {p.gemm.scales_of(tile.group, feature_of<kGated>(p.gemm, tile, 0)),
                               p.gemm.scales_of(tile.group, feature_of<kGated>(p.gemm, tile, 1))};
  // A quad holds its weights' scales for four steps, and fetches the next four meanwhile.
  const auto fetch = [&](int first_step) {
    const int column =
        min(first_step + lane_id() % 4, p.steps - 1) * kStep >> p.gemm.scale_layout.log_columns;
    return float2{__ldg(rows[0] + column), __ldg(rows[1] + column)};
  };
#pragma unroll
  for (float& sum : sums) sum = 0;
  float2 next = fetch(0);
#pragma unroll 1
  for (int first = 0; first < p.steps; first += 4) {
    const float2 held = next;
    next = fetch(first + 4);
#pragma unroll 1
    for (int step = first; step < min(first + 4, p.steps); ++step, ring.advance()) {
      wgmma::Sums<kTokens> part;
      start_stage<kTokens>(p, ring, consumer, part, false);
      const float weight[] = {__shfl_sync(kWholeWarp, held.x, step, 4),
                              __shfl_sync(kWholeWarp, held.y, step, 4)};
      Vector<float, 4> token[kTokens / 16];
#pragma unroll
      for (int j = 0; j < kTokens / 16; ++j) {
        token[j] =
            reinterpret_cast<const Vector<float, 4>*>(ring.stage() + p.scales_offset)[4 * j + lane_id() % 4];
      }
      wgmma::wait<0>();
      wgmma::pin(part);
      release<true>(p, ring.empty());
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        sums[i] = fmaf(part[i], weight[i / 2 % 2] * token[i / 8].at[i / 4 % 2 * 2 + i % 2], sums[i]);
      }
    }
  }
}

template <bool kPromotes, bool kGated>
__device__ void consume(const Parameters& p, Shared& shared, int consumer) {
  Ring ring = shared.ring(p);
  Epilogue<kPromotes, kGated> epilogue(p, shared, consumer);
  wgmma::Sums<kMostTokens<kPromotes>> sums = {};
  while (true) {
    ring.wait_until_full();
    const Tile tile = read_tile(shared.tiles[ring.index()]);
    if (tile.tokens == 0) break;
    epilogue.fetch(tile);
    wgmma::with_width<wgmma::kColumnStep, kMostTokens<kPromotes>>(tile.tokens, [&](auto width) {
      if constexpr (kPromotes) {
        multiply_promoting<width.value, kGated>(p, ring, consumer, tile, sums);
      } else {
        multiply_fast<width.value>(p, ring, consumer, sums);
      }
    });
    p.gemm.dtype == DType::kBFloat16 ? epilogue.template store<DType::kBFloat16>(tile, sums)
                                     : epilogue.template store<DType::kFloat16>(tile, sums);
  }
  epilogue.finish();
}

}  // namespace narrowcast
