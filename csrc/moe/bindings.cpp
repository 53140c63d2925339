#include "common/bindings.h"

#include "moe/moe.h"

using namespace narrowcast;

PYBIND11_MODULE(routing, module) {
  module.def("group_ends",
             [](Address sizes, bool wide_sizes, int groups, int rows, Address ends, Address errors,
                Address stream) { group_ends({sizes, wide_sizes}, groups, rows, ends, errors, stream); });

  module.def("zero_trailing_rows",
             [](Address matrix, int rows, int64_t row_bytes, Address end, Address stream) {
               zero_trailing_rows(matrix, rows, row_bytes, end, stream);
             });

  module.def("sort_by_expert",
             [](Address ids, bool wide_ids, int slots, int top_k, int experts, Address group_sizes,
                Address token_of_row, Address row_of_slot, Address errors, Address stream) {
               sort_by_expert({ids, wide_ids}, slots, top_k, experts,
                              {group_sizes, token_of_row, row_of_slot}, errors, stream);
             });

  module.def("permute", [](Address values, Address scales, Address row_values, Address row_scales,
                           Address row_of_slot, int tokens, int top_k, int64_t token_bytes,
                           int scales_per_token, Address stream) {
    permute(
        {values, scales, row_values, row_scales, row_of_slot, tokens, top_k, token_bytes, scales_per_token},
        stream);
  });

  module.def("permute_columns", [](Address input, Address output, Address perm, Address routing, bool wide,
                                   int top_k, int groups, int m, int k, Address errors, Address stream) {
    permute_columns({input, output, perm, {routing, wide}, top_k, groups, m, k, errors}, stream);
  });

  module.def("combine", [](Address rows, Address output, int dtype, Address row_of_slot, bool wide,
                           int unsorted_experts, Address weights, int weights_dtype, int tokens, int top_k,
                           int width, Address residual, float scale, Address stream) {
    combine({rows,
             output,
             DType(dtype),
             {row_of_slot, wide},
             unsorted_experts,
             weights,
             DType(weights_dtype),
             tokens,
             top_k,
             width,
             residual,
             scale},
            stream);
  });

  module.def("combine_gradients", [](Address grad_output, Address rows, Address row_of_slot, Address weights,
                                     Address grad_rows, Address grad_weights, int dtype, int weights_dtype,
                                     int tokens, int top_k, int width, Address stream) {
    combine_gradients({grad_output, rows, row_of_slot, weights, grad_rows, grad_weights, DType(dtype),
                       DType(weights_dtype), tokens, top_k, width},
                      stream);
  });

  module.def("gated_activation", [](Address gate_up, Address gradient, Address output, int dtype, int m,
                                    int n, std::tuple<int, float, float, float, float, float> activation,
                                    Address stream) {
    gated_activation(
        {gate_up, gradient, output, DType(dtype), m, n, std::make_from_tuple<GatedActivation>(activation)},
        stream);
  });
}
