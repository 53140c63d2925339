#include "common/gemm_from_python.h"
#include "fp8_gemm/fp8_gemm.h"

using namespace narrowcast;

using TilingFields = std::tuple<int, int, int, int>;

PYBIND11_MODULE(fp8_gemm, module) {
  module.def("multiply", [](bool promotes, const GemmTensors& tensors, const GemmSizes& sizes,
                            TilingFields tiling, Address stream) {
    (promotes ? fp8_gemm<true> : fp8_gemm<false>)(gemm_of(tensors, sizes),
                                                  std::make_from_tuple<Fp8Tiling>(tiling), stream);
  });

  module.def("multiply_ragged", [](const GemmTensors& tensors, const GemmSizes& sizes, TilingFields tiling,
                                   Address first_chunks, Address stream) {
    ragged_fp8_gemm(gemm_of(tensors, sizes), std::make_from_tuple<Fp8Tiling>(tiling), first_chunks, stream);
  });
}
