"""Humming's GEMMs, dense and grouped, from bf16 to bf16. Humming is optional."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

from narrowcast.ops.quant import GroupSize

DTYPES = {
    "fp8": "float8e4m3",
    "fp6": "float6e3m2",
    "fp6_e2m3": "float6e2m3",
    "fp4": "float4e2m1",
    "int4": "uint4",
}


def is_installed() -> bool:
    return importlib.util.find_spec("humming") is not None


def quantize(weight: torch.Tensor, format: str, group_size: GroupSize, fp8_input: bool) -> torch.nn.Module:
    # With FP8 activations it is fastest on MXFP4, whose scales are powers of two.
    is_mxfp4 = fp8_input and (format, group_size) == ("fp4", 32)
    with weight.device:
        layer = importlib.import_module("humming.layer").HummingLayer(
            shape_n=weight.shape[-2],
            shape_k=weight.shape[-1],
            num_experts=len(weight) if weight.ndim == 3 else None,
            torch_dtype=weight.dtype,
            weight_config={
                "dtype": DTYPES[format],
                "group_size": 0 if group_size == "row" else group_size,
                "has_zero_point": format == "int4",
                "scale_dtype": "float8e8m0" if is_mxfp4 else None,
            },
            input_config={"dtype": "float8e4m3"} if fp8_input else None,
        )
    layer.load_from_unquantized(weight)
    layer.transform()
    return layer


def gemm(layer: torch.nn.Module, x: torch.Tensor, sizes: torch.Tensor | None) -> Callable[[], torch.Tensor]:
    gemm_type = "dense" if sizes is None else "grouped_contiguous"
    # Its own tuning for this M. By default it would first compile its tunings for every other M too.
    tuning = importlib.import_module("humming.tune").get_heuristics_config(
        layer.humming_config, shape_m=len(x), gemm_type=gemm_type
    )
    offsets = None if sizes is None else F.pad(sizes.cumsum(0), (1, 0))
    return partial(
        layer, x, expert_layout=offsets, compute_config={"gemm_type": gemm_type}, tuning_config=tuning
    )
