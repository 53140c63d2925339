#include "common/bindings.h"

#include "quantizer/quantizer.h"

using namespace narrowcast;
using GroupingTuple = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>;

PYBIND11_MODULE(quantizer, module) {
  module.def("quantize",
             [](const std::string& format, GroupingTuple sizes, Address values, int dtype, Address codes,
                Address scales, int scales_dtype, bool rounds_scales, float peak_limit, bool search,
                std::tuple<float, float> octaves, bool stochastic, uint64_t seed, Address stream) {
               const auto grouping = std::make_from_tuple<Grouping>(sizes);
               const Quantization job{values,        DType(dtype), codes,      scales, DType(scales_dtype),
                                      rounds_scales, peak_limit,   stochastic, seed};
               if (format == "int4") {
                 find_int4_scales(grouping, job, stream);
               } else {
                 if (!search && quantize_short_groups(format, grouping, job, stream)) return;
                 if (!search && quantize_long_groups(format, grouping, job, stream)) return;
                 find_float_scales(format, grouping, job, stream);
               }
               if (search)
                 search_scales(format, grouping, job, std::make_from_tuple<Octaves>(octaves), stream);
               quantize_under_scales(format, grouping, job, stream);
             });

  module.def("dequantize", [](const std::string& format, GroupingTuple sizes, Address codes, Address scales,
                              int scales_dtype, Address values, int dtype, Address indexes, bool wide_indexes,
                              int64_t count, int64_t slices, Address faults, Address stream) {
    dequantize(format, std::make_from_tuple<Grouping>(sizes),
               {codes, scales, DType(scales_dtype), values, DType(dtype)},
               {{indexes, wide_indexes}, count, slices, faults}, stream);
  });
}
