// A weight's gradient is the same GEMM: the columns of the output's gradient are its tokens, those of the
// input its features, and each group's depth is its own rows.
#include "fp8_gemm/kernel.cuh"

void narrowcast::ragged_fp8_gemm(const Gemm& gemm, const Fp8Tiling& tiling, const int32_t* first_chunks,
                                 Stream stream) {
  const int group_rows = gemm.rows / gemm.groups;
  const auto map_chunks = [&](const void* codes, int64_t rows, int box_rows) {
    return TensorMap(codes, {{kStep, 1, kStep}, {rows, kStep, box_rows}, {gemm.depth / kStep, rows * kStep}});
  };
  allow_shared_memory(fp8_gemm_kernel<false, false, true>);
  launch_tiles<false>(fp8_gemm_kernel<false, false, true>,
                      map_chunks(gemm.codes, gemm.features, tiling.consumers * wgmma::kRows),
                      map_chunks(gemm.tokens, group_rows, kLoadTokens), gemm, tiling,
                      {first_chunks, group_rows}, stream);
}
