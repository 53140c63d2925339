// One warp's attention to packed tiles. Lane 4 g + t scores head g against tokens 4 t to 4 t + 3, and sums
// dims 8 r + g of the values.
//
// Codes are never scaled. Masked into the low end of a bf16 they are tiny multiples of themselves, which the
// tensor cores multiply exactly; the other operand is lifted to keep the products in range. A key's scale and
// shift go on its score, and a value's scale on its weight.
#pragma once

#include "attention/tile.cuh"
#include "common/attention/softmax.cuh"
#include "common/formats.cuh"
#include "common/ptx/mma.cuh"

namespace narrowcast {

// One side of a tile, in a lane's registers.
template <typename Tile>
class Codes {
 public:
  // A code is 2^kLog2Unit times the bf16 number that holds it.
  static constexpr int kLog2Unit = Tile::kBits == 4 ? 133 : Tile::kBits == 8 ? 120 : 0;

  __device__ Codes(const uint8_t* tile, Side side) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      pieces_[i] = reinterpret_cast<const Piece*>(tile + side * Tile::kCodeBytes)[i * kWarpSize + lane_id()];
  }

  __device__ uint32_t pair(int j, int r) const {
    const int bit = (j * (Tile::kDims / 8) + r) * Tile::kBits;
    const uint32_t word = pieces_[bit / 64].at[bit / 16 % 4];
    if (Tile::kBits == 16) return word;
    if (Tile::kBits == 4) return word >> bit % 16 & 0x000f000f;
    const uint32_t high = bit % 16 ? word : word << 8;
    return (high & 0x80008000) | (high >> 4 & 0x07f007f0);
  }

 private:
  using Piece = Vector<uint32_t, 4>;
  static constexpr int kPieces = Tile::kCodeBytes / (kWarpSize * sizeof(Piece));

  Piece pieces_[kPieces];
};

template <typename Tile>
class WarpAttention {
  static constexpr int kDims = Tile::kDims, kGroups = Tile::kGroups, kGroupSteps = kDims / 16 / kGroups;
  static constexpr int kLog2Lift = 64;
  static constexpr float kLift = power_of_two(kLog2Lift);
  template <typename Any>
  static constexpr float kUnit = power_of_two(Codes<Any>::kLog2Unit - kLog2Lift);

 public:
  // `first_value` is that of this lane's head in the query.
  __device__ WarpAttention(const Attention& args, int64_t first_value) : factor_(args.scale * kLog2E) {
    float2 pairs[kDims / 8];  // dims 8 r + 2 t and the next
    with_known_dtype(args.splits.dtype, [&](DType dtype) {
#pragma unroll
      for (int r = 0; r < kDims / 8; ++r)
        pairs[r] = load_pair(args.query, dtype, first_value / 2 + 4 * r + lane_id() % 4);
    });
#pragma unroll
    for (int first = 0; first < kDims; first += kRotated) {
      float values[16];
#pragma unroll
      for (int r = 0; r < 8; ++r)
        values[2 * r] = pairs[first / 8 + r].x, values[2 * r + 1] = pairs[first / 8 + r].y;
      if (Tile::kBits == 4) rotate_in_quad(values);
#pragma unroll
      for (int r = 0; r < 8; ++r) {
        const uint32_t pair = query_[first / 8 + r] =
            pack_pair(DType::kBFloat16, values[2 * r] * kLift, values[2 * r + 1] * kLift);
        const auto [low, high] = unpack_pair(DType::kBFloat16, pair);
        query_sums_[first * kGroups / kDims] += low + high;
      }
    }
#pragma unroll
    for (float& sum : query_sums_) sum = sum_of_lanes<4>(sum) * (factor_ / kLift);
  }

  // `Any` is Tile or its Recent. Bit i of `seen` is for token i, and tokens that are not seen may hold
  // anything.
  template <typename Any>
  __device__ void attend_to(const uint8_t* tile, uint32_t seen) {
    seen >>= lane_id() % 4 * 4;
    float weights[4];
    score<Any>(tile, seen, weights);
    softmax_.weigh(weights, [&](float decay) {
#pragma unroll
      for (float& shift : shifts_) shift *= decay;
    });
    add_values<Any>(tile, seen, weights);
  }

  __device__ void write(Partial<kDims> (&heads)[kBlockHeads]) const {
    const int g = lane_id() / 4, t = lane_id() % 4;
    softmax_.write_totals(heads);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int group = i / 2, head = 2 * t + i % 2;
      const float shift = __shfl_sync(kWholeWarp, sum_of_lanes<4>(shifts_[group]), 4 * head);
#pragma unroll
      for (int in_group = 0; in_group < 2 * kGroupSteps; ++in_group) {
        const int r = 2 * group * kGroupSteps + in_group;
        heads[head].sums[8 * r + g] = fmaf(softmax_.sums[r / 2][r % 2 * 2 + i % 2], kUnit<Tile>, shift);
      }
    }
  }

 private:
  // As `rotate`, for 64 values held by four lanes.
  __device__ static void rotate_in_quad(float (&values)[16]) {
    const auto dim = [](int i) { return i / 2 * 8 + lane_id() % 4 * 2 + i % 2; };
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = with_sign(values[i], dim(i));
    butterflies_within_lane(values);
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = with_sign(butterfly(butterfly(values[i], 1), 2) / 8, dim(i));
  }

  // The scales and shifts of this lane's four tokens.
  template <typename Any>
  __device__ static Vector<uint32_t, 4> scales(const uint8_t* tile, Side side, int group) {
    constexpr uint32_t kOneAndZero = 0x3f80;
    if (Any::kGroups == 0) return {kOneAndZero, kOneAndZero, kOneAndZero, kOneAndZero};
    return reinterpret_cast<const Vector<uint32_t, 4>*>(tile + Any::scale_at(side, group, 0))[lane_id() % 4];
  }

  // The scores, in base 2.
  template <typename Any>
  __device__ void score(const uint8_t* tile, uint32_t seen, float (&scores)[4]) const {
    const Codes<Any> keys(tile, kKeys);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float dots[2][4] = {};  // the MMA's lower eight rows are idle
#pragma unroll
      for (int i = 0; i < 2 * kGroupSteps; ++i) {
        const int j = i % 2, r = 2 * (group * kGroupSteps + i / 2);
        mma<DType::kBFloat16>(dots[j], {query_[r], 0, query_[r + 1], 0}, keys.pair(j, r),
                              keys.pair(j, r + 1));
      }
      const auto stored = scales<Any>(tile, kKeys, group);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [scale, shift] = unpack_pair(DType::kBFloat16, stored.at[i]);
        scores[i] = fmaf(dots[i / 2][i % 2] * (factor_ * kUnit<Any>), scale,
                         fmaf(query_sums_[group], shift, group ? scores[i] : 0));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] = seen >> i & 1 ? scores[i] : -INFINITY;
  }

  template <typename Any>
  __device__ void add_values(const uint8_t* tile, uint32_t seen, const float (&weights)[4]) {
    constexpr float kFactor = power_of_two(kLog2Lift + Codes<Any>::kLog2Unit - Codes<Tile>::kLog2Unit);
    const Codes<Any> values(tile, kValues);
    const auto pair = [&](int j, int r) {  // only bf16 can be a NaN, which a weight of zero would not hide
      const uint32_t mask = (seen >> 2 * j & 1) * 0xffff | (seen >> (2 * j + 1) & 1) * 0xffff0000;
      return Any::kBits == 16 ? values.pair(j, r) & mask : values.pair(j, r);
    };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto stored = scales<Any>(tile, kValues, group);
      float scaled[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto [scale, shift] = unpack_pair(DType::kBFloat16, seen >> i & 1 ? stored.at[i] : 0);
        scaled[i] = weights[i] * kFactor * scale;
        shifts_[group] = fmaf(weights[i], shift, shifts_[group]);
      }
      const uint32_t first = pack_pair(DType::kBFloat16, scaled[0], scaled[1]),
                     second = pack_pair(DType::kBFloat16, scaled[2], scaled[3]);
#pragma unroll
      for (int i = 0; i < kGroupSteps; ++i) {
        const int step = group * kGroupSteps + i, r = 2 * step;
        mma<DType::kBFloat16>(softmax_.sums[step], {pair(0, r), pair(0, r + 1), pair(1, r), pair(1, r + 1)},
                              first, second);
      }
    }
  }

  const float factor_;
  uint32_t query_[kDims / 8];
  float query_sums_[kGroups] = {};
  float shifts_[kGroups] = {};  // of this lane's tokens alone
  OnlineSoftmax<kDims> softmax_;
};

}  // namespace narrowcast
