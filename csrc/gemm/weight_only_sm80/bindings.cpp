#include "gemm/bindings.h"

#include "gemm/weight_only_sm80/tiling.h"

using namespace narrowcast;

PYBIND11_MODULE(widening_gemm, module) {
  module.def("gemm", [](const std::string& format, bool starts_early, const GemmTensors& tensors,
                        const GemmSizes& sizes, std::tuple<int, int> tiling, Address stream) {
    weight_only_gemm(format, std::array{gemm_of(tensors, sizes, starts_early)},
                     std::make_from_tuple<MmaTiling>(tiling), stream);
  });
}
