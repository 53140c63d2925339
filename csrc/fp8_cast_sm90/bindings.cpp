#include "common/bindings.h"

#include "fp8_cast_sm90/fp8_cast.h"

using namespace narrowcast;

PYBIND11_MODULE(fp8_cast, module) {
  module.def("cut_into_chunks", [](Address sizes, bool wide, int groups, int rows, Address errors,
                                   Address firsts, Address chunks, int max_chunks, Address stream) {
    cut_into_chunks({sizes, wide}, groups, rows, errors, firsts, chunks, max_chunks, stream);
  });

  module.def("cast", [](Address values, Address chunks, Address amaxes, Address row_codes, Address row_scales,
                        Address column_codes, Address column_scales, int dtype, int chunk_count, int groups,
                        int columns, int even_rows, Address stream) {
    cast({values, chunks, amaxes, row_codes, row_scales, column_codes, column_scales, DType(dtype),
          chunk_count, groups, columns, even_rows},
         stream);
  });
}
