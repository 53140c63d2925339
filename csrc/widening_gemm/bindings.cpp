#include "common/bindings.h"

#include "widening_gemm/widening_gemm.h"

using namespace narrowcast;

PYBIND11_MODULE(widening_gemm, module) {
  module.def("widening_gemm", [](const std::string& format, Address tokens, Address codes, Address scales,
                                 Address bias, Address output, int dtype, Address sizes, bool wide_sizes,
                                 int groups, int rows, int features, int depth, int scale_columns,
                                 std::tuple<int, int, int> tiling, Address faults, Address stream) {
    widening_gemm(format,
                  {tokens,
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
                   scale_columns,
                   faults},
                  std::make_from_tuple<WideningTiling>(tiling), stream);
  });
}
