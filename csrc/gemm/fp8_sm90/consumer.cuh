// What the fast and the promoting consumer share: taking a tile, multiplying a stage and releasing it.
#pragma once

#include "gemm/fp8_sm90/epilogue.cuh"

namespace narrowcast {

// Releases a stage. A block multicasts into its peer's stages too, so a lane of each warp arrives in each
// block. Where all lanes read scales that cp.async wrote, all arrive in their own block: racecheck does not
// take one lane's arrival for its warp's.
class Release {
 public:
  __device__ static int arrivals(const Parameters& p, bool all_lanes) {
    return p.tiling.consumers * 4 * ((all_lanes ? kWarpSize : 1) + p.paired());
  }

  // The shuffle keeps this in a register. Reading the parameters again would stall each stage.
  __device__ explicit Release(const Parameters& p)
      : peer_(__shfl_sync(kWholeWarp, p.paired() ? p.rank() ^ 1 : -1, 0)) {}

  __device__ void operator()(Barrier& empty, bool all_lanes = false) const {
    if (all_lanes || lane_id() == 0) empty.arrive();
    if (peer_ >= 0 && lane_id() == 0) empty.arrive_in_block(peer_);
  }

 private:
  const int peer_;
};

// The first of the two rows of a stage's weights that this lane multiplies. The other is 8 below it.
template <KSplit kSplit>
__device__ int upper_row() {
  return (kSplit == KSplit::kConsumers ? thread_in_consumer() : threadIdx.x) / kWarpSize * 16 + lane_id() / 4;
}

// Waits for the next tile. The lane that will release the stage reads it, since the producer waits for no
// other.
__device__ inline Tile next_tile(const Tile* tiles, const Pipeline& pipeline) {
  pipeline.wait_until_full();
  const Tile read = lane_id() == 0 ? tiles[pipeline.index()] : Tile{};
  const auto share = [](int value) { return __shfl_sync(kWholeWarp, value, 0); };
  return {share(read.group), share(read.first_n), share(read.first_m), share(read.m)};
}

}  // namespace narrowcast
