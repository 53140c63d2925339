// Builds a Gemm from the tuples that Python passes.
#pragma once

#include "common/bindings.h"
#include "gemm/gemm.h"

namespace narrowcast {

// As ops/gemm/kernels/launcher.py passes them: the addresses of a call, and the sizes, which are cached.
using GemmTensors = std::tuple<Address, Address, Address, Address, Address, Address, Address, bool>;
using GemmSizes =
    std::tuple<int, int, int, int, int, int, int, std::tuple<int64_t, int, int, int, int, int, int>,
               std::tuple<int, float, float, float, float, float>, Address>;

// `routing` is the group sizes, or with a `top_k` the slots' ids.
inline Gemm gemm_of(const GemmTensors& tensors, const GemmSizes& sizes, bool starts_early = false) {
  const auto& [tokens, token_scales, codes, scales, bias, output, routing, wide] = tensors;
  const auto& [dtype, scales_per_token, top_k, groups, m, n, k, scale_layout, activation, errors] = sizes;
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
          .m = m,
          .n = n,
          .k = k,
          .scale_layout = std::make_from_tuple<ScaleLayout>(scale_layout),
          .activation = std::make_from_tuple<GatedActivation>(activation),
          .errors = errors,
          .starts_early = starts_early};
}

}  // namespace narrowcast
