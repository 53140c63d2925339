#include "common/bindings.h"

#include "sampling/sampling.h"

using namespace narrowcast;

PYBIND11_MODULE(sampling, module) {
  module.def("sample", [](Address logits, int dtype, int64_t stride, int rows, int vocabulary, Address params,
                          Address is_eos, Address states, Address summaries, Address out, Address slots,
                          int capacity, Address turn, Address stream) {
    const Logits given{logits, DType(dtype), stride, rows, vocabulary};
    const SamplingProblem problem{given, params, is_eos, states, summaries, out, {slots, capacity, turn}};
    summarize_chunks(problem, stream);
    choose_tokens(problem, stream);
  });
}
