#include "widening_gemm/kernel.cuh"

template void narrowcast::launch_format<narrowcast::Int4>(const Gemm&, const MmaTiling&, Stream);
