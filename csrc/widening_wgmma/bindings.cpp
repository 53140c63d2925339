#include "common/gemm_from_python.h"
#include "widening_wgmma/widening_wgmma.h"

using namespace narrowcast;

PYBIND11_MODULE(widening_wgmma, module) {
  module.def("multiply", [](const std::string& format, const GemmTensors& tensors, const GemmSizes& sizes,
                            std::tuple<int, int, int, int, Address> tiling, Address stream) {
    widening_gemm(format, gemm_of(tensors, sizes), std::make_from_tuple<WgmmaTiling>(tiling), stream);
  });
}
