#include "widening_gemm/dispatch.cuh"
#include "widening_wgmma/widening_wgmma.h"

template void narrowcast::widening_gemm(const std::string&, const Gemm&, const WgmmaTiling&, Stream);
