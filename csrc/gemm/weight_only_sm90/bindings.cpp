#include "gemm/bindings.h"

#include <pybind11/stl.h>

#include "gemm/weight_only_sm90/tiling.h"

using namespace narrowcast;

namespace {

using TilingFields = std::tuple<int, int, int, int, Address, std::tuple<bool, Address, float>>;

WgmmaTiling tiling_of(const TilingFields& fields) {
  const auto& [tile_m, consumers, max_splits, blocks, workspace, fusion] = fields;
  return {tile_m, consumers, max_splits, blocks, workspace, std::make_from_tuple<Fusion>(fusion)};
}

}  // namespace

PYBIND11_MODULE(widening_wgmma, module) {
  module.def("gemm", [](const std::string& format, bool starts_early, const GemmTensors& tensors,
                        const GemmSizes& sizes, const TilingFields& tiling, Address stream) {
    weight_only_gemm(format, std::array{gemm_of(tensors, sizes, starts_early)}, tiling_of(tiling), stream);
  });

  module.def("gemms",
             [](const std::string& format, const std::vector<std::pair<GemmTensors, GemmSizes>>& each,
                const TilingFields& tiling, Address stream) {
               std::vector<Gemm> gemms;
               for (const auto& [tensors, sizes] : each) gemms.push_back(gemm_of(tensors, sizes, true));
               weight_only_gemm(format, gemms, tiling_of(tiling), stream);
             });
}
