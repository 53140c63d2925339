#pragma once

#include "common/bindings.h"
#include "widening_gemm/problem.h"

namespace narrowcast {

// As ops/widening.py passes them.
using ProblemFields = std::tuple<Address, Address, Address, Address, Address, int, Address, bool, int, int,
                                 int, int, std::tuple<int64_t, int, int, int>, Address>;

inline WideningGemm problem_of(const ProblemFields& fields) {
  const auto& [tokens, codes, scales, bias, output, dtype, sizes, wide_sizes, groups, rows, features, depth,
               scale_layout, faults] = fields;
  return {tokens,
          codes,
          scales,
          bias,
          output,
          DType(dtype),
          {sizes, wide_sizes},
          groups,
          rows,
          features,
          depth,
          std::make_from_tuple<ScaleLayout>(scale_layout),
          faults};
}

}  // namespace narrowcast
