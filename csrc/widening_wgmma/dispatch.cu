#include "common/formats.cuh"
#include "widening_wgmma/widening_wgmma.h"

namespace narrowcast {

template <typename Format>
void launch_format(const WideningGemm&, const WgmmaTiling&, Stream);

void widening_wgmma(const std::string& format, const WideningGemm& gemm, const WgmmaTiling& tiling,
                    Stream stream) {
  with_format(format, [&]<typename Format>(Format) {
    if constexpr (Format::kBits <= 8) return launch_format<Format>(gemm, tiling, stream);
    throw std::invalid_argument("widening_wgmma does not take " + format);
  });
}

}  // namespace narrowcast
