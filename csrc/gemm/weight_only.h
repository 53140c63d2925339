// The entry point of the weight-only GEMMs (W4A16, W6A16, W8A16): 16-bit tokens times quantized weights.
#pragma once

#include <span>
#include <string>

#include "gemm/gemm.h"

namespace narrowcast {

// The type of the tiling picks the kernel family. K is whole blocks of codes. Only weight_only_sm90 takes
// several GEMMs, which are dense, and differ only in their weights, biases, outputs and N.
template <typename Tiling>
void weight_only_gemm(const std::string& format, std::span<const Gemm>, const Tiling&, Stream);

}  // namespace narrowcast
