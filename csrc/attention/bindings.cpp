#include "common/bindings.h"

#include "attention/kv_cache.h"

using namespace narrowcast;

namespace {

using CacheFields =
    std::tuple<Address, Address, Address, bool, Address, bool, int, int, int, int, int, int, Address>;
using StridedFields = std::tuple<Address, int64_t, int64_t, int64_t>;
using SplitsFields = std::tuple<int, Address, Address, Address, int, int, int, int, int>;
using IntegersFields = std::tuple<Address, bool>;

Cache cache_of(const CacheFields& fields) {
  const auto& [pool, recent, table, wide_table, lengths, wide_lengths, bits, head_size, heads, batch,
               sequence_pages, pages, errors] = fields;
  return {pool,
          recent,
          {table, wide_table},
          {lengths, wide_lengths},
          bits,
          head_size,
          heads,
          batch,
          sequence_pages,
          pages,
          errors};
}

}  // namespace

PYBIND11_MODULE(kv_cache, module) {
  module.def("append", [](const CacheFields& cache, StridedFields keys, StridedFields values, int dtype,
                          IntegersFields bounds, IntegersFields rows, int sequences, int tokens, int window,
                          Address stream) {
    using std::make_from_tuple;
    append(cache_of(cache),
           {make_from_tuple<Strided>(keys), make_from_tuple<Strided>(values), DType(dtype),
            make_from_tuple<Integers>(bounds), make_from_tuple<Integers>(rows), sequences, tokens, window},
           stream);
  });

  module.def("dequantize",
             [](const CacheFields& cache, Address output, int dtype, int first, int tokens, Address stream) {
               dequantize(cache_of(cache), output, DType(dtype), first, tokens, stream);
             });

  module.def("attend", [](const CacheFields& cache, Address query,
                          std::tuple<Address, int64_t, int64_t, int> visible, int window, float scale,
                          const SplitsFields& splits, Address stream) {
    const auto& [count, partials, sinks, output, sinks_dtype, dtype, batch, heads, head_size] = splits;
    attend(cache_of(cache),
           {query,
            std::make_from_tuple<Mask>(visible),
            window,
            scale,
            {count, partials, sinks, output, DType(sinks_dtype), DType(dtype), batch, heads, head_size}},
           stream);
  });
}
