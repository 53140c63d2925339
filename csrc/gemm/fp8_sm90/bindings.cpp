#include "gemm/bindings.h"

#include "gemm/fp8_sm90/fp8_gemm.h"

using namespace narrowcast;

PYBIND11_MODULE(fp8_gemm, module) {
  module.def("gemm",
             [](const GemmTensors& tensors, const GemmSizes& sizes, Fp8TilingFields tiling, Address stream) {
               fast_gemm(gemm_of(tensors, sizes), std::make_from_tuple<Fp8Tiling>(tiling), stream);
             });

  module.def("promoting_gemm",
             [](const GemmTensors& tensors, const GemmSizes& sizes, Fp8TilingFields tiling, Address stream) {
               promoting_gemm(gemm_of(tensors, sizes), std::make_from_tuple<Fp8Tiling>(tiling), stream);
             });

  module.def("ragged_gemm", [](const GemmTensors& tensors, const GemmSizes& sizes, Fp8TilingFields tiling,
                               Address first_chunks, Address stream) {
    ragged_gemm(gemm_of(tensors, sizes), std::make_from_tuple<Fp8Tiling>(tiling), first_chunks, stream);
  });
}
