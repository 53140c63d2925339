#include "common/bindings.h"

#include "quantize/quantize.h"

using namespace narrowcast;
using GroupingTuple = std::tuple<int64_t, int64_t, int64_t, int64_t, int64_t>;

PYBIND11_MODULE(quantizer, module) {
  module.def("quantize",
             [](const std::string& format, GroupingTuple sizes, Address values, int dtype, Address codes,
                Address scales, int scales_dtype, bool rounds_scales, float amax_limit, bool search,
                std::tuple<float, float> range, bool stochastic, uint64_t seed, Address stream) {
               const auto grouping = std::make_from_tuple<Grouping>(sizes);
               const Quantization args{values,        DType(dtype), codes,      scales, DType(scales_dtype),
                                       rounds_scales, amax_limit,   stochastic, seed};
               if (format == "int4") {
                 find_int4_scales(grouping, args, stream);
               } else {
                 if (!search && quantize_short_groups(format, grouping, args, stream)) return;
                 if (!search && quantize_long_groups(format, grouping, args, stream)) return;
                 find_float_scales(format, grouping, args, stream);
               }
               if (search)
                 search_scales(format, grouping, args, std::make_from_tuple<SearchRange>(range), stream);
               quantize_under_scales(format, grouping, args, stream);
             });

  module.def("quantize_tokens", [](int tokens, int length, bool interleaved, Address values, int dtype,
                                   Address codes, Address scales, float amax_limit, Address stream) {
    quantize_tokens(tokens, length, interleaved,
                    {values, DType(dtype), codes, scales, DType::kFloat32, false, amax_limit}, stream);
  });

  module.def("dequantize",
             [](const std::string& format, GroupingTuple sizes, Address codes, Address scales,
                int scales_dtype, int64_t scales_pitch, Address values, int dtype, Address indexes,
                bool wide_indexes, int64_t count, int64_t slices, Address errors, Address stream) {
               dequantize(format, std::make_from_tuple<Grouping>(sizes),
                          {codes, scales, DType(scales_dtype), scales_pitch, values, DType(dtype)},
                          {{indexes, wide_indexes}, count, slices, errors}, stream);
             });
}
