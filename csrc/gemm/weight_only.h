// The entry point of the weight-only GEMMs (W4A16, W6A16, W8A16): 16-bit tokens times quantized weights.
#pragma once

#include <string>

#include "gemm/gemm.h"

namespace narrowcast {

// The type of the tiling picks the kernel family. K is whole blocks of codes.
template <typename Tiling>
void weight_only_gemm(const std::string& format, const Gemm&, const Tiling&, Stream);

}  // namespace narrowcast
