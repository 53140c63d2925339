"""A builder for each op, and the list of them."""

from .builder import CUDAOpBuilder


class QuantizerBuilder(CUDAOpBuilder):
    """Quantize, dequantize and selective dequantize, in every format."""

    NAME = "quantizer"
    FOLDER = "quantize"


class RoutingBuilder(CUDAOpBuilder):
    """The kernels around an MoE layer's GEMMs: sort, permute, gated activation and combine."""

    NAME = "routing"
    FOLDER = "moe"


class Fp8GemmBuilder(CUDAOpBuilder):
    """The FP8 grouped GEMM on TMA and wgmma."""

    NAME = "fp8_gemm"
    FOLDER = "gemm/fp8_sm90"
    _HOPPER_ONLY = True


class MixedInputGemmBuilder(CUDAOpBuilder):
    """The same GEMM for FP6, FP4 and int4 weights, which it converts to FP8 in registers."""

    NAME = "mixed_input_gemm"
    FOLDER = "gemm/fp8_sm90/mixed_input"
    _HOPPER_ONLY = True


class Fp8CastBuilder(CUDAOpBuilder):
    """Quantizes to FP8 and transposes, for training."""

    NAME = "fp8_cast"
    FOLDER = "fp8_cast"
    _HOPPER_ONLY = True


class WideningGemmBuilder(CUDAOpBuilder):
    """The weight-only GEMM on mma.sync, for a small M, in every weight format."""

    NAME = "widening_gemm"
    FOLDER = "gemm/weight_only_sm80"


class WideningWgmmaBuilder(CUDAOpBuilder):
    """The weight-only GEMM on TMA and wgmma, for any M, in every weight format."""

    NAME = "widening_wgmma"
    FOLDER = "gemm/weight_only_sm90"
    _HOPPER_ONLY = True


class TransposedGemmBuilder(CUDAOpBuilder):
    """The gradient of a GEMM's input, from packed weights."""

    NAME = "transposed_gemm"
    FOLDER = "gemm/transposed_sm90"
    _HOPPER_ONLY = True


class LoraBuilder(CUDAOpBuilder):
    """LoRA's small GEMMs for experts, and their gradients."""

    NAME = "lora"
    FOLDER = "gemm/lora"


class ExpertCacheBuilder(CUDAOpBuilder):
    """Fetches routed experts from pinned host memory, and caches them."""

    NAME = "expert_cache"
    FOLDER = "expert_cache"


class KVCacheBuilder(CUDAOpBuilder):
    """The quantized KV cache: append, dequantize and decode attention."""

    NAME = "kv_cache"
    FOLDER = "attention"


class SamplingBuilder(CUDAOpBuilder):
    """Chooses tokens from logits: greedily, or with temperature, top-k, top-p and min-p."""

    NAME = "sampling"
    FOLDER = "sampling"


class DecodeBuilder(CUDAOpBuilder):
    """The kernels of a fused decoder layer: a GEMM for a few tokens, norm, RoPE, top-k and the delta rule."""

    NAME = "decode"
    FOLDER = "decode"


class CompatBuilder(CUDAOpBuilder):
    """The kernels of `narrowcast.compat`, which read other libraries' layouts."""

    NAME = "compat"
    FOLDER = "compat"


ALL_OPS: tuple[type[CUDAOpBuilder], ...] = (
    QuantizerBuilder,
    RoutingBuilder,
    Fp8GemmBuilder,
    MixedInputGemmBuilder,
    Fp8CastBuilder,
    WideningGemmBuilder,
    WideningWgmmaBuilder,
    TransposedGemmBuilder,
    LoraBuilder,
    ExpertCacheBuilder,
    KVCacheBuilder,
    SamplingBuilder,
    DecodeBuilder,
    CompatBuilder,
)
