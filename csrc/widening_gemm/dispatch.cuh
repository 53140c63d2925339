#pragma once

#include "common/formats.cuh"
#include "widening_gemm/widening_gemm.h"

namespace narrowcast {

// Each format has a file that instantiates this, so that they compile side by side.
template <typename Format, typename Tiling>
void launch_format(const Gemm&, const Tiling&, Stream);

template <typename Tiling>
void widening_gemm(const std::string& format, const Gemm& gemm, const Tiling& tiling, Stream stream) {
  with_format(format, [&]<typename Format>(Format) {
    if constexpr (Format::kBits <= 8) return launch_format<Format>(gemm, tiling, stream);
    throw std::invalid_argument("the widening kernels do not take " + format);
  });
}

}  // namespace narrowcast
