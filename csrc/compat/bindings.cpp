#include "common/bindings.h"

#include "compat/fbgemm_kv_cache.h"

using namespace narrowcast;

using Pair = std::pair<Address, Address>;

PYBIND11_MODULE(compat, module) {
  module.def("dequantize_rows",
             [](Pair rows, Pair qparams, Pair outputs, Address lengths, bool wide_lengths, Address table,
                bool wide_table, int bits, int head_size, int groups, int heads, int batch, int tokens,
                int sequence_pages, int page_tokens, Address errors, Address stream) {
               dequantize_rows({{rows.first, rows.second},
                                {qparams.first, qparams.second},
                                {outputs.first, outputs.second},
                                {lengths, wide_lengths},
                                {table, wide_table},
                                bits,
                                head_size,
                                groups,
                                heads,
                                batch,
                                tokens,
                                sequence_pages,
                                page_tokens,
                                errors},
                               stream);
             });
}
