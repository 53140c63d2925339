#pragma once

#include "common/bindings.h"
#include "common/gemm.h"

namespace narrowcast {

// As ops/gemm_launch.py passes them: what changes from call to call, and what does not.
using GemmTensors = std::tuple<Address, Address, Address, Address, Address, Address, Address, bool>;
using GemmSizes = std::tuple<int, int, int, int, int, int, int, std::tuple<int64_t, int, int, int, int>,
                             std::tuple<int, float, float, float, float, float>, Address>;

// `routing` is the group sizes, or with a `top_k` the slots' ids.
inline Gemm gemm_of(const GemmTensors& tensors, const GemmSizes& sizes) {
  const auto& [tokens, token_scales, codes, scales, bias, output, routing, wide] = tensors;
  const auto& [dtype, scales_per_token, top_k, groups, rows, features, depth, scale_layout, gate, faults] =
      sizes;
  const Integers integers{routing, wide}, none{};
  return {.tokens = tokens,
          .token_scales = token_scales,
          .scales_per_token = scales_per_token,
          .codes = codes,
          .scales = scales,
          .bias = bias,
          .output = output,
          .dtype = DType(dtype),
          .group_sizes = top_k ? none : integers,
          .slots = {top_k ? integers : none, top_k},
          .groups = groups,
          .rows = rows,
          .features = features,
          .depth = depth,
          .scale_layout = std::make_from_tuple<ScaleLayout>(scale_layout),
          .gate = std::make_from_tuple<Gate>(gate),
          .faults = faults};
}

}  // namespace narrowcast
