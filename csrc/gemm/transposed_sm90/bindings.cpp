#include "gemm/bindings.h"

#include "gemm/transposed_sm90/transposed.h"

using namespace narrowcast;

PYBIND11_MODULE(transposed_gemm, module) {
  module.def("gemm",
             [](const std::string& format, const GemmTensors& tensors, const GemmSizes& sizes, int max_blocks,
                Address stream) { transposed_gemm(format, gemm_of(tensors, sizes), max_blocks, stream); });
}
