// What both kinds of consumer do with the ring.
#pragma once

#include "fp8_gemm/output.cuh"

namespace narrowcast {

// A block writes into its partner's stages too, so a lane of each warp releases a stage in each block. If
// promoting, all lanes read scales from their own block's stage, and all release it.
template <bool kPromotes>
class Release {
 public:
  __device__ static int arrivals(const Parameters& p) {
    return p.tiling.consumers * 4 * (p.tiling.cluster_size + (kPromotes ? kWarpSize - 1 : 0));
  }

  // The shuffle keeps this in a register. Reading the parameters again would stall each stage.
  __device__ explicit Release(const Parameters& p)
      : partner_(__shfl_sync(kWholeWarp, p.paired() ? p.rank() ^ 1 : -1, 0)) {}

  __device__ void operator()(Barrier& empty) const {
    if (kPromotes || lane_id() == 0) empty.arrive();
    if (partner_ >= 0 && lane_id() == 0) empty.arrive_in_block(partner_);
  }

 private:
  const int partner_;
};

// Read by a lane that will release the stage, since the producer waits for no other.
__device__ inline Tile next_tile(const Shared& shared, const Ring& ring) {
  ring.wait_until_full();
  const Tile read = lane_id() == 0 ? shared.tiles[ring.index()] : Tile{};
  const auto share = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
  return {share(read.group), share(read.first_feature), share(read.first_token), share(read.tokens)};
}

// Starts on a whole stage: 64 rows at `a` by kColumns rows at `b`.
template <int kColumns>
__device__ __forceinline__ void start_multiplying(float* sums, const uint8_t* a, const uint8_t* b,
                                                  bool adds) {
  const uint64_t first_a = wgmma::describe(a), first_b = wgmma::describe(b);
  wgmma::begin();
#pragma unroll
  for (int k = 0; k < kStep / wgmma::kDepth; ++k) {
    wgmma::multiply<kColumns>(sums, first_a + k * wgmma::kNextDepth, first_b + k * wgmma::kNextDepth,
                              k > 0 || adds);
  }
  wgmma::commit();
}

}  // namespace narrowcast
