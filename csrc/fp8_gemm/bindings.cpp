#include "common/bindings.h"

#include "fp8_gemm/fp8_gemm.h"

using namespace narrowcast;

PYBIND11_MODULE(fp8_gemm, module) {
  module.def("fp8_gemm",
             [](Address tokens, Address token_scales, Address weights, Address weight_scales, Address bias,
                Address output, int dtype, Address sizes, bool wide_sizes, int groups, int rows, int features,
                int depth, std::tuple<int, int, int> tiling, Address faults, Address stream) {
               fp8_gemm({tokens,
                         token_scales,
                         weights,
                         weight_scales,
                         bias,
                         output,
                         DType(dtype),
                         {sizes, wide_sizes},
                         groups,
                         rows,
                         features,
                         depth,
                         faults},
                        std::make_from_tuple<Tiling>(tiling), stream);
             });
}
