"""Reads ModelOpt's NVFP4 and FP8."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...integrations.transformers.hub import Repository
from ...module_inject.config import Scheme
from ...ops.quant import BLOCK, GroupSize, nvfp4
from ..reader import Checkpoint
from . import fp8, nibbles
from .base import CodesAndScales, Finder, StoredWeight, Unsupported

METHOD, CONFIG_FILE = "modelopt", "hf_quant_config.json"
NVFP4_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8")
FP8_ALGORITHMS: dict[str, GroupSize] = {
    "FP8": "tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "row",
    "FP8_PB_WO": BLOCK,
}


def read_config_file(repository: Repository) -> dict[str, Any] | None:
    """The description that older checkpoints have in place of a `quantization_config`."""
    if (path := repository.find(CONFIG_FILE)) is None:
        return None
    try:
        described = json.loads(Path(path).read_bytes())["quantization"]
        return described | {"quant_method": METHOD} if described["quant_algo"] else None  # only the KV cache
    except (ValueError, TypeError, LookupError) as error:
        raise ValueError(f"{path} is truncated or damaged ({error!r}); fetch it again") from None


def finder(quantization: Mapping[str, Any]) -> Finder:
    described = quantization.get("quantization") or quantization
    is_mixed = described.get("quant_algo") == "MIXED_PRECISION"
    sizes = set()
    for layer in (described.get("quantized_layers") or {}).values() if is_mixed else [described]:
        algorithm, size = str(layer.get("quant_algo")).upper(), layer.get("group_size")
        if algorithm.startswith(("W8A8", "INT8")):
            raise Unsupported(f"INT8 activations (ModelOpt's {algorithm}), which our layers do not have")
        if algorithm not in (*NVFP4_ALGORITHMS, *FP8_ALGORITHMS):
            raise Unsupported(f"ModelOpt's {algorithm}, and only its NVFP4 and FP8 are read")
        if algorithm in NVFP4_ALGORITHMS and size not in (None, nvfp4.GROUP_SIZE):
            raise Unsupported(f"NVFP4 in groups of {size}, where ours have {nvfp4.GROUP_SIZE}")
        if FP8_ALGORITHMS.get(algorithm) == BLOCK and size:
            fp8.block_size([size, size])
        sizes.add(FP8_ALGORITHMS.get(algorithm))
    return partial(_find, [size for size in FP8_ALGORITHMS.values() if size in sizes] or ["tensor"])


def _find(fp8_sizes: list[GroupSize], checkpoint: Checkpoint) -> Iterator[tuple[str, StoredWeight]]:
    for scales in checkpoint.headers:
        if scales.endswith("pre_quant_scale"):
            raise Unsupported(f"scales on an activation ({scales}), which our layers do not apply")
        if not scales.endswith("weight_scale"):
            continue
        # The experts of Llama 4 and GPT-OSS stay in one tensor, [experts, in, out].
        fused = scales.endswith("_weight_scale")
        key = scales.removesuffix("_weight_scale" if fused else "_scale")
        checkpoint.expect(key, ["U8", "F8_E4M3"])
        if checkpoint.type_of(key) == "U8":
            yield key, _nvfp4(checkpoint, key, scales, fused)
        elif fused:
            yield key, _fused_fp8(checkpoint, key, scales)
        else:
            given = checkpoint.shape_of(scales)  # those of blocks are [down, 1, across, 1]
            yield (
                key,
                fp8.stored(checkpoint, key, scales, given[::2] if len(given) == 4 else given, fp8_sizes),
            )


def _nvfp4(checkpoint: Checkpoint, key: str, scales: str, fused: bool) -> StoredWeight:
    *experts, first, second = checkpoint.matrix_shape(key, ["U8"], stacked=True)
    outputs, inputs = (second, 2 * first) if fused else (first, 2 * second)
    groups, keys = -(-inputs // nvfp4.GROUP_SIZE), (key, scales, scales + "_2")
    checkpoint.expect(
        scales, ["F8_E4M3"], (*experts, *((groups, outputs) if fused else (outputs, groups))), key
    )
    nibbles.expect_global_scale(checkpoint, keys[2], experts)
    read = partial(nibbles.read_nvfp4, checkpoint, *keys, divides=False, transposed=fused)
    return StoredWeight(keys, nibbles.NVFP4, torch.Size((*experts, outputs, inputs)), read)


def _fused_fp8(checkpoint: Checkpoint, key: str, scales: str) -> StoredWeight:
    """They have one scale in all, or one for each expert."""
    *experts, inputs, outputs = checkpoint.matrix_shape(key, ["F8_E4M3"], stacked=True)
    nibbles.expect_global_scale(checkpoint, scales, experts)

    def read() -> CodesAndScales:
        of_rows = checkpoint.as_stored(scales).float().view(-1, 1, 1).expand(*experts, outputs, 1)
        return checkpoint.as_stored(key).view(torch.uint8).mT.contiguous(), of_rows.contiguous()

    scheme = Scheme(weights="fp8", group_size="row")
    return StoredWeight((key, scales), scheme, torch.Size((*experts, outputs, inputs)), read)
