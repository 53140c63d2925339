#include "common/gemm_from_python.h"
#include "widening_gemm/widening_gemm.h"

using namespace narrowcast;

PYBIND11_MODULE(widening_gemm, module) {
  module.def("multiply", [](const std::string& format, const GemmTensors& tensors, const GemmSizes& sizes,
                            std::tuple<int, int> tiling, Address stream) {
    widening_gemm(format, gemm_of(tensors, sizes), std::make_from_tuple<MmaTiling>(tiling), stream);
  });
}
