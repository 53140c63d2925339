"""The builders."""

from .builder import CUDAOpBuilder


class QuantizerBuilder(CUDAOpBuilder):
    """Quantize, dequantize and selective dequantize, in every format."""

    NAME = "quantizer"


class RoutingBuilder(CUDAOpBuilder):
    """The steps around an expert layer's GEMMs: sort, gather, gate and combine, and their gradients."""

    NAME = "routing"


class Fp8GemmBuilder(CUDAOpBuilder):
    """The FP8 grouped GEMM on TMA and wgmma."""

    NAME = "fp8_gemm"
    _HOPPER_ONLY = True


class Fp8CastBuilder(CUDAOpBuilder):
    """Rounds to FP8 and transposes, for training."""

    NAME = "fp8_cast"
    _HOPPER_ONLY = True


class WideningGemmBuilder(CUDAOpBuilder):
    """The GEMM for few rows, in every weight format."""

    NAME = "widening_gemm"


class WideningWgmmaBuilder(CUDAOpBuilder):
    """The GEMM on TMA and wgmma for any number of rows, in every weight format."""

    NAME = "widening_wgmma"
    _HOPPER_ONLY = True


class ExpertCacheBuilder(CUDAOpBuilder):
    """Fetches routed experts from pinned host memory, and caches them."""

    NAME = "expert_cache"


class KVCacheBuilder(CUDAOpBuilder):
    """The quantized KV cache: append, dequantize and decode attention."""

    NAME = "kv_cache"


ALL_OPS: tuple[type[CUDAOpBuilder], ...] = (
    QuantizerBuilder,
    RoutingBuilder,
    Fp8GemmBuilder,
    Fp8CastBuilder,
    WideningGemmBuilder,
    WideningWgmmaBuilder,
    ExpertCacheBuilder,
    KVCacheBuilder,
)
