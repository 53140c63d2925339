#include "gemm/bindings.h"

#include "gemm/fp8_sm90/mixed_input/mixed_input.h"

using namespace narrowcast;

PYBIND11_MODULE(mixed_input_gemm, module) {
  module.def("gemm", [](const std::string& format, const GemmTensors& tensors, const GemmSizes& sizes,
                        std::tuple<int, int, int, int> tiling, Address stream) {
    mixed_input_gemm(format, gemm_of(tensors, sizes), std::make_from_tuple<Fp8Tiling>(tiling), stream);
  });
}
