#include "widening_gemm/problem_from_python.h"
#include "widening_wgmma/widening_wgmma.h"

using namespace narrowcast;

PYBIND11_MODULE(widening_wgmma, module) {
  module.def("multiply", [](const std::string& format, const ProblemFields& fields,
                            std::tuple<int, int, int, int, Address> tiling, Address stream) {
    widening_wgmma(format, problem_of(fields), std::make_from_tuple<WgmmaTiling>(tiling), stream);
  });
}
