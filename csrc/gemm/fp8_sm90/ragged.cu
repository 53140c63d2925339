// The GEMM of a weight's gradient. It is the same kernel: M is the width of the output's gradient, N that of
// the input, and each group's K is its own rows, which the op fp8_cast has transposed into chunks of 128.
#include "gemm/fp8_sm90/fast_consumer.cuh"
#include "gemm/fp8_sm90/kernel.cuh"
#include "gemm/fp8_sm90/mainloop.cuh"

void narrowcast::ragged_gemm(const Gemm& gemm, const Fp8Tiling& tiling, const int32_t* first_chunks,
                             Stream stream) {
  const int group_m = gemm.m / gemm.groups;
  const auto map_chunks = [&](const void* codes, int64_t rows, int box_rows) {
    return TensorMap(codes, {{kStep, 1, kStep}, {rows, kStep, box_rows}, {gemm.k / kStep, rows * kStep}});
  };
  using Consumer = FastConsumer<RaggedMainloop, AnyDType<false>>;
  allow_shared_memory<Consumer>();
  launch_tiles<Consumer>(map_chunks(gemm.codes, gemm.n, tiling.consumers * wgmma::kRows),
                         map_chunks(gemm.tokens, group_m, kLoadBoxM), gemm, tiling,
                         {.ragged = {first_chunks, group_m}}, stream);
}
