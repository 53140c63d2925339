#include "gemm/bindings.h"

#include "gemm/fp8_sm90/mixed_input/mixed_input.h"

using namespace narrowcast;

PYBIND11_MODULE(mixed_input_gemm, module) {
  module.def("gemm", [](const std::string& format, const GemmTensors& tensors, const GemmSizes& sizes,
                        std::tuple<Fp8TilingFields, Address> arguments, Address stream) {
    const auto& [tiling, workspace] = arguments;
    mixed_input_gemm(format, gemm_of(tensors, sizes), std::make_from_tuple<Fp8Tiling>(tiling), workspace,
                     stream);
  });

  module.def("convert_and_multiply",
             [](const std::string& format, const GemmTensors& tensors, const GemmSizes& sizes,
                std::tuple<Fp8TilingFields, int, int, int, Address> arguments, Address stream) {
               const auto& [tiling, chunk_n, head_rows, claimed_rows, buffer] = arguments;
               const Chunking chunking{std::make_from_tuple<Fp8Tiling>(tiling), chunk_n, head_rows,
                                       claimed_rows};
               convert_and_multiply(format, gemm_of(tensors, sizes), chunking, buffer, stream);
             });
}
