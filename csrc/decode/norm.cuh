// RMSNorm by a whole block. Bound by latency, so a thread keeps its first eight values and their weights in
// registers. Those of a longer row are read twice.
#pragma once

#include <algorithm>

#include "common/dtype.cuh"
#include "decode/block_sum.cuh"
#include "decode/decode.h"

namespace narrowcast {

constexpr int kMaxRowThreads = 1024;

// Enough that each has one piece of eight values.
inline int threads_for_row(int width) { return std::min(round_up(width / 8, kWarpSize), kMaxRowThreads); }

__device__ inline void unpack_piece(const uint4& piece, DType dtype, float (&values)[8]) {
  load_values(&piece, dtype == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16, values);
}

class NormedRow {
 public:
  // Before the wait for the kernel that writes the row.
  __device__ explicit NormedRow(const RmsNorm& args) : args_(args), first_weights_(weights(threadIdx.x)) {}

  // It only starts the load.
  __device__ void load() { first_values_ = values(threadIdx.x); }

  // Calls store(index, piece) over the row, after a barrier. Without a norm, the pieces are as given.
  template <typename Store>
  __device__ void for_each_piece(Store store) const {
    float own[8], factors[8], squares = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < pieces(); i += blockDim.x) {
      unpack_piece(i == threadIdx.x ? first_values_ : values(i), args_.dtype, own);
#pragma unroll
      for (float value : own) squares = fmaf(value, value, squares);
    }
    const float factor = rsqrtf(__fdividef(block_sum(squares), args_.width) + args_.norm.epsilon);
#pragma unroll 1
    for (int i = threadIdx.x; i < pieces(); i += blockDim.x) {
      uint4 piece = i == threadIdx.x ? first_values_ : values(i);
      if (args_.norm.weight) {
        unpack_piece(piece, args_.dtype, own);
        unpack_piece(i == threadIdx.x ? first_weights_ : weights(i), args_.dtype, factors);
#pragma unroll
        for (int j = 0; j < 8; ++j) own[j] *= factor * (factors[j] + args_.norm.offset);
        store_values(&piece, args_.dtype == DType::kBFloat16 ? DType::kBFloat16 : DType::kFloat16, own);
      }
      store(i, piece);
    }
  }

  __device__ int pieces() const { return args_.width / 8; }

 private:
  __device__ uint4 values(int i) const {
    return i < pieces() ? static_cast<const uint4*>(args_.input)[blockIdx.x * args_.stride / 8 + i] : uint4{};
  }

  __device__ uint4 weights(int i) const {
    return args_.norm.weight && i < pieces() ? static_cast<const uint4*>(args_.norm.weight)[i] : uint4{};
  }

  const RmsNorm& args_;
  const uint4 first_weights_;
  uint4 first_values_;
};

}  // namespace narrowcast
