// The gradient of a GEMM's input, from the packed weights as they are stored. kernel.cu describes the kernel.
#pragma once

#include <string>

#include "gemm/gemm.h"

namespace narrowcast {

// output [M, K] = tokens [M, N] x weights [N, K], in 16 bits. N is a multiple of 8, and the weights are as
// for the weight-only kernels.
void transposed_gemm(const std::string& format, const Gemm&, int max_blocks, Stream);

}  // namespace narrowcast
