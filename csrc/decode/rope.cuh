// The norm of a head, and its rotary embedding. A team of lanes takes the head. A lane has two quads of it,
// which in the part that turns are half of that part apart.
#pragma once

#include "common/dtype.cuh"
#include "common/launch.cuh"
#include "decode/decode.h"

namespace narrowcast {

// Calls `function` with values of the heads' type and of the tables', which is the same or fp32.
template <typename Function>
void with_rope_types(DType heads, const Rotary& rotary, Function function) {
  const auto with_heads = [&]<typename T>(T) {
    rotary.dtype == DType::kFloat32 ? function(T{}, float{}) : function(T{}, T{});
  };
  heads == DType::kBFloat16 ? with_heads(__nv_bfloat16{}) : with_heads(__half{});
}

// All but the norm's divisor is linear: a value becomes own x itself + partner x the one that it turns with.
// Those factors are worked out first, so that little is left to do once the values exist.
template <typename T>
class HeadLane {
 public:
  HeadLane() = default;

  // Lanes past the head's `size` give zeros, and only its first `rotated` values turn.
  template <typename Table>
  __device__ HeadLane(Table, const Heads& heads, const Rotary& rotary, int rotated, int64_t token, int head,
                      int size, int member)
      : first_(static_cast<const T*>(heads.values) + token * heads.token_stride + head * heads.head_stride),
        exists_(member * 8 < size),
        interleaved_(rotary.interleaved),
        size_(heads.norm.weight ? size : 0),
        epsilon_(heads.norm.epsilon) {
    const bool turns = member * 8 < rotated;
    Four<T> weights[2];
    Four<Table> cos[2], sin[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = columns_[i] = turns ? member * 4 + i * rotated / 2 : member * 8 + i * 4;
      const int entry = interleaved_ ? column / 8 * 4 : column < rotary.table_width ? column : member * 4;
      weights[i] = load<T>(heads.norm.weight, column, exists_ && heads.norm.weight);
      cos[i] = load<Table>(rotary.cos, token * rotary.table_width + entry, turns);
      sin[i] = load<Table>(rotary.sin, token * rotary.table_width + entry, turns);
    }
    const float offset = heads.norm.weight ? heads.norm.offset : 1;
    with_pairing([&](bool interleaved) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const auto weight = [&](int j) { return float(weights[j / 4].at[j % 4]) + offset; };
        const auto look_up = [&](const Four<Table>& table) {
          const float own = table.at[i % 4], of_low = table.at[i % 4 / 2], of_high = table.at[2 + i % 4 / 2];
          return !interleaved ? own : columns_[i / 4] & 4 ? of_high : of_low;
        };
        const int other = partner_of(i, interleaved);
        own_[i] = weight(i) * (look_up(cos[i / 4]) + !turns);
        partner_[i] = weight(other) * look_up(sin[i / 4]) * (other < i ? 1 : -1);
      }
    });
  }

  // It only starts the loads, so that those of several heads are in flight together.
  __device__ void load_values() {
#pragma unroll
    for (int i = 0; i < 2; ++i) values_[i] = load<T>(first_, columns_[i], exists_);
  }

  // A whole warp calls this. `store` gets a column, and the two words from there on.
  template <typename Store>
  __device__ void finish(int log_team, Store store) const {
    constexpr DType kDType = std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16;
    float values[8], results[8], squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      values[i] = values_[i / 4].at[i % 4], squares = fmaf(values[i], values[i], squares);
    for (int i = 0; i < log_team; ++i) squares += __shfl_xor_sync(kWholeWarp, squares, 1 << i);
    const float factor = size_ ? rsqrtf(__fdividef(squares, size_) + epsilon_) : 1;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float partner = interleaved_ ? values[partner_of(i, true)] : values[partner_of(i, false)];
      results[i] = fmaf(values[i], own_[i], partner * partner_[i]) * factor;
    }
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      store(columns_[i / 4], uint2{pack_pair(kDType, results[i], results[i + 1]),
                                   pack_pair(kDType, results[i + 2], results[i + 3])});
  }

 private:
  template <typename Value>
  struct alignas(4 * sizeof(Value)) Four {
    Value at[4];
  };

  template <typename Value>
  __device__ static Four<Value> load(const void* array, int64_t first, bool exists) {
    using Words = std::conditional_t<sizeof(Value) == 2, uint2, uint4>;
    Words words{};
    if (exists) words = *reinterpret_cast<const Words*>(static_cast<const Value*>(array) + first);
    return reinterpret_cast<const Four<Value>&>(words);
  }

  __device__ static constexpr int partner_of(int i, bool interleaved) { return i ^ (interleaved ? 1 : 4); }

  template <typename Function>
  __device__ void with_pairing(Function function) const {
    interleaved_ ? function(true) : function(false);
  }

  const T* first_;
  bool exists_, interleaved_;
  float size_, epsilon_;  // the first is zero for no norm
  int columns_[2];
  float own_[8], partner_[8];
  Four<T> values_[2];
};

}  // namespace narrowcast
