#include "common/formats.cuh"
#include "widening_gemm/widening_gemm.h"

namespace narrowcast {

template <typename Format>
void launch_format(const WideningGemm&, const MmaTiling&, Stream);

void widening_mma(const std::string& format, const WideningGemm& gemm, const MmaTiling& tiling,
                  Stream stream) {
  with_format(format, [&]<typename Format>(Format) {
    if constexpr (Format::kBits <= 8) return launch_format<Format>(gemm, tiling, stream);
    throw std::invalid_argument("widening_mma does not take " + format);
  });
}

}  // namespace narrowcast
