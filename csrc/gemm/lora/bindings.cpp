#include "common/bindings.h"

#include "gemm/lora/lora.h"

using namespace narrowcast;

using ShapeFields = std::tuple<int, Address, bool, int, int, int, Address>;

static LoraShape shape_of(const ShapeFields& fields) {
  const auto& [dtype, group_sizes, wide, groups, m, rank, errors] = fields;
  return {DType(dtype), {group_sizes, wide}, groups, m, rank, errors};
}

PYBIND11_MODULE(lora, module) {
  module.def("update", [](const ShapeFields& shape, Address x, Address first, Address second, Address inner,
                          Address y, int k, int n, float scaling, Address stream) {
    lora_update(shape_of(shape), {x, first, second, inner, y, k, n, scaling}, stream);
  });

  module.def("gradient", [](const ShapeFields& shape, Address inner, Address wide, Address gradient,
                            int dtype, int64_t group_stride, int64_t rank_stride, int64_t column_stride,
                            int width, Address stream) {
    lora_gradient(shape_of(shape),
                  {inner, wide, gradient, DType(dtype), group_stride, rank_stride, column_stride, width},
                  stream);
  });
}
