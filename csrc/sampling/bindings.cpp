#include "common/bindings.h"

#include "sampling/sampling.h"

using namespace narrowcast;

PYBIND11_MODULE(sampling, module) {
  module.def("sample", [](Address logits, int dtype, int64_t stride, int rows, int vocabulary, bool is_greedy,
                          float scale, int top_k, double top_p, float min_p, Address table, Address is_eos,
                          bool pads, int64_t pad_token, Address summaries, Address out, Address stream) {
    const auto field = [&](int index) { return Address{table.value + sizeof(int64_t) * rows * index}; };
    const SamplingProblem problem{{logits, DType(dtype), stride, rows, vocabulary},
                                  {is_greedy, scale, top_k, top_p, min_p},
                                  {field(0), field(1), field(2), field(3), field(4), field(5)},
                                  is_eos,
                                  pads,
                                  pad_token,
                                  summaries,
                                  out};
    summarize_chunks(problem, stream);
    choose_tokens(problem, stream);
  });
}
