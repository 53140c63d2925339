#include "gemm/weight_only.cuh"
#include "gemm/weight_only_sm80/tiling.h"

template void narrowcast::weight_only_gemm(const std::string&, std::span<const Gemm>, const MmaTiling&,
                                           Stream);
