#include "widening_wgmma/kernel.cuh"

template void narrowcast::launch_format<narrowcast::Fp4E2M1>(const Gemm&, const WgmmaTiling&, Stream);
