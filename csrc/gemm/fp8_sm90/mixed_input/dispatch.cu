#include "common/formats.cuh"
#include "gemm/fp8_sm90/mixed_input/mixed_input.h"

void narrowcast::mixed_input_gemm(const std::string& format, const Gemm& gemm, const Fp8Tiling& tiling,
                                  void* workspace, Stream stream) {
  with_format(format,
              [&]<typename Format>(Format) { mixed_input_gemm<Format>(gemm, tiling, workspace, stream); });
}

void narrowcast::convert_and_multiply(const std::string& format, const Gemm& gemm, const Chunking& chunking,
                                      uint8_t* buffer, Stream stream) {
  with_any_format(
      format, [&]<typename Format>(Format) { convert_and_multiply<Format>(gemm, chunking, buffer, stream); });
}
