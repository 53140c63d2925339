"""How compressed-tensors describes and stores one Linear layer, in each format that we export."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from ...module_inject.config import Scheme
from ...ops.quant import BLOCK, QuantizedTensor, get_format, int4, nvfp4, unpack
from . import nibbles
from .base import CHUNK_ROWS, Tensors
from .compressed_tensors import METHOD

FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
INT4_GROUP_SIZES = (32, 64, 128, "row")  # those of vLLM's Marlin kernels
WAY_OUT = 'quantize the original model so, or load this one with such a scheme and "requantize": true'


def config_group(name: str, scheme: Scheme, inputs: int) -> dict[str, Any]:
    """The entry of `config_groups` for the weight `name`, but for its targets."""
    size, activations = scheme.group_size, None
    if scheme.weights == "fp8_e4m3" and size in ("row", "tensor", BLOCK):
        in_blocks, layout = size == BLOCK, "float-quantized"
        weights = FP8 | (
            {"strategy": "block", "block_structure": list(BLOCK)} if in_blocks else _along("row")
        )
        if scheme.activations != "unquantized":
            activations = FP8 | (_along(BLOCK[1]) if in_blocks else {"strategy": "token"}) | {"dynamic": True}
    elif scheme.weights == "int4" and size in INT4_GROUP_SIZES and not scheme.act_order:
        layout, weights = "pack-quantized", {"type": "int", "num_bits": 4, "symmetric": False, **_along(size)}
    elif scheme.weights == "nvfp4":
        layout = "nvfp4-pack-quantized"
        weights = FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": size}
        weights["scale_dtype"] = str(torch.float8_e4m3fn)
    else:
        why = (
            "which no other library reads"
            if scheme.weights.startswith("fp6")
            else f"which {METHOD} cannot hold"
        )
        raise ValueError(
            f'{name} is {scheme}, {why}. The export takes fp8 by "row", "tensor" or [128, 128], nvfp4, and '
            f'int4 by 32, 64, 128 or "row" without activation order; {WAY_OUT}'
        )
    if isinstance(size, int) and inputs % size:
        raise ValueError(
            f"{name} has {inputs} inputs, but {METHOD} needs whole groups of {size}; "
            "choose a group_size that divides them, or give it a null rule"
        )
    return {"format": layout, "weights": weights | {"dynamic": False}, "input_activations": activations}


def _along(size: object) -> dict[str, Any]:
    return {"strategy": "channel"} if size == "row" else {"strategy": "group", "group_size": size}


def fp8_tensors(key: str, q: QuantizedTensor, dtype: torch.dtype) -> Tensors:
    scales = q.scales.to(dtype, copy=True, memory_format=torch.contiguous_format)
    if not torch.allclose(scales.float(), q.scales, rtol=2**-8, atol=0):
        raise ValueError(f"the scales of {key} do not fit {dtype}; export the model in bf16")
    return {key: q.codes.clone().view(torch.float8_e4m3fn), key + "_scale": scales}


def int4_tensors(key: str, q: QuantizedTensor, dtype: torch.dtype) -> Tensors:
    """The scales are in the model's `dtype` if that holds them exactly."""
    scales, zeros = int4.split(q.scales)
    dtype = next(
        t for t in (dtype, torch.float16, torch.bfloat16, torch.float32) if scales.to(t).float().equal(scales)
    )
    return {
        key + "_packed": _in_words(_in_order(q)),
        key + "_scale": scales.to(dtype),
        key + "_zero_point": _in_words(
            nibbles.join(F.pad(zeros.T.byte(), (0, len(zeros) % 2)))
        ).T.contiguous(),
        key + "_shape": torch.tensor(q.shape),
    }


def nvfp4_tensors(joined: Mapping[str, QuantizedTensor]) -> Tensors:
    """Layers that vLLM joins get one global scale, the largest, since it applies one to them all."""
    levels = {key: nvfp4.split(q.scales, q.shape[1]) for key, q in joined.items()}
    every = torch.cat([global_scales for _, global_scales in levels.values()]).flatten()
    shared = every[_multiplier(every).argmax()].view(1)
    shared = shared.where(shared != 0, 1)  # of a matrix of zeros
    tensors: Tensors = {}
    for key, (scales, global_scales) in levels.items():
        exact, codes = (
            scales.double() * (_multiplier(global_scales) / _multiplier(shared)),
            _in_order(joined[key]),
        )
        rounded = exact.to(torch.float8_e4m3fn)
        is_used = (codes & 0x77).unflatten(1, (scales.shape[1], -1)).any(-1)
        changes = (rounded.double() - exact).abs() * is_used
        if changes.max() > nvfp4.SMALLEST_SCALE / 2:
            raise ValueError(
                f"vLLM needs one global scale for {' and '.join(joined)}, which would change their values; "
                "export them in another format, or quantize the original model"
            )
        if changes.any():  # a power of two has shifted them into the subnormals
            warnings.warn(
                "to give the layers that vLLM joins one global scale, the export rounds the scales of "
                "some groups that are under 1/10,000 of their largest weight",
                stacklevel=2,
            )
        divisor = torch.where(shared < 0, -shared, 1 / shared)
        tensors |= {key + "_packed": codes, key + "_scale": rounded, key + "_global_scale": divisor}
    return tensors


def _multiplier(global_scales: torch.Tensor) -> torch.Tensor:
    return torch.where(global_scales < 0, -1 / global_scales.double(), global_scales.double())


def _in_order(q: QuantizedTensor) -> torch.Tensor:
    """The codes, two to a byte."""
    chunks = (unpack(chunk, get_format(q.format), q.shape[1]) for chunk in q.codes.split(CHUNK_ROWS))
    return torch.cat([nibbles.join(F.pad(chunk, (0, q.shape[1] % 2))) for chunk in chunks])


def _in_words(pairs: torch.Tensor) -> torch.Tensor:
    return F.pad(pairs, (0, -pairs.shape[1] % 4)).flatten().view(torch.int32).view(len(pairs), -1)
