#include "widening_wgmma/kernel.cuh"

template void narrowcast::launch_format<narrowcast::Fp6E3M2>(const Gemm&, const WgmmaTiling&, Stream);
