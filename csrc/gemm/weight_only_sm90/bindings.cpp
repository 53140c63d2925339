#include "gemm/bindings.h"

#include <pybind11/stl.h>

#include "gemm/weight_only_sm90/tiling.h"

using namespace narrowcast;

PYBIND11_MODULE(widening_wgmma, module) {
  module.def("gemm",
             [](const std::string& format, bool starts_early, const GemmTensors& tensors,
                const GemmSizes& sizes, std::tuple<int, int, int, int, Address> tiling, Address stream) {
               weight_only_gemm(format, std::array{gemm_of(tensors, sizes, starts_early)},
                                std::make_from_tuple<WgmmaTiling>(tiling), stream);
             });

  module.def("gemms",
             [](const std::string& format, const std::vector<std::pair<GemmTensors, GemmSizes>>& each,
                std::tuple<int, int, int, int, Address> tiling, Address stream) {
               std::vector<Gemm> gemms;
               for (const auto& [tensors, sizes] : each) gemms.push_back(gemm_of(tensors, sizes, true));
               weight_only_gemm(format, gemms, std::make_from_tuple<WgmmaTiling>(tiling), stream);
             });
}
