#include "widening_wgmma/kernel.cuh"

template void narrowcast::launch_format<narrowcast::Int4>(const Gemm&, const WgmmaTiling&, Stream);
