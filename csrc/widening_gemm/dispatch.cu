#include "widening_gemm/dispatch.cuh"

template void narrowcast::widening_gemm(const std::string&, const Gemm&, const MmaTiling&, Stream);
