#include "widening_gemm/problem_from_python.h"
#include "widening_gemm/widening_gemm.h"

using namespace narrowcast;

PYBIND11_MODULE(widening_gemm, module) {
  module.def("multiply", [](const std::string& format, const ProblemFields& fields,
                            std::tuple<int, int> tiling, Address stream) {
    widening_mma(format, problem_of(fields), std::make_from_tuple<MmaTiling>(tiling), stream);
  });
}
