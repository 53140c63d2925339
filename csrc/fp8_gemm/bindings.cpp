#include "common/gemm_from_python.h"
#include "fp8_gemm/fp8_gemm.h"

using namespace narrowcast;

PYBIND11_MODULE(fp8_gemm, module) {
  module.def("multiply", [](bool promotes, const GemmTensors& tensors, const GemmSizes& sizes,
                            std::tuple<int, int, int, int> tiling, Address stream) {
    (promotes ? fp8_gemm<true> : fp8_gemm<false>)(gemm_of(tensors, sizes),
                                                  std::make_from_tuple<Fp8Tiling>(tiling), stream);
  });
}
