"""Reads the quantized checkpoints of other libraries. Codes and scales are rearranged, never rounded."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from ...module_inject.config import Scheme
from ...ops.quant import BLOCK, GroupSize, get_format, int4, pack, scales_shape
from ..reader import FLOATS, USE_ORIGINAL, Checkpoint, Packed

Finder = Callable[[Checkpoint], Iterator[tuple[str, Packed]]]
CodesAndScales = tuple[torch.Tensor, torch.Tensor]

AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs is
MX_GROUP = 32
SLAB_ROWS = 1024  # bounds the temporaries of repacking


class _Unsupported(Exception):
    """Says what a checkpoint has that we cannot hold exactly."""


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except _Unsupported as what:
        raise ValueError(f"{name} is already quantized, with {what}; {USE_ORIGINAL}") from None


def check(name: str, quantization: Mapping[str, Any]) -> Finder:
    method = str(quantization.get("quant_method")).lower()
    with _explained(name):
        if method not in METHODS:
            raise _Unsupported(f"the method {method!r}, which is none of {', '.join(METHODS)}")
        return METHODS[method](quantization)


def find_packed(checkpoint: Checkpoint, quantization: Mapping[str, Any]) -> dict[str, Packed]:
    """A layer that the checkpoint leaves out has none of the format's tensors, so no list of them is read."""
    with _explained(checkpoint.name):
        if found := dict(check(checkpoint.name, quantization)(checkpoint)):
            return found
    raise ValueError(
        f"config.json says that {checkpoint.name} is already quantized, but it has no weight in that format; "
        "remove its quantization_config if the weights are unquantized"
    )


def _block_fp8(quantization: Mapping[str, Any]) -> Finder:
    if block := quantization.get("weight_block_size"):
        return partial(_find_fp8, [_block(block)], "auto")
    return _find_fp8_of_unstated_groups


def _find_fp8_of_unstated_groups(checkpoint: Checkpoint) -> Iterator[tuple[str, Packed]]:
    """To transformers they are blocks, and older tools meant a scale for each tensor."""
    in_blocks = any(checkpoint.shape_of(scales).numel() > 1 for _, scales in _fp8_pairs(checkpoint))
    return _find_fp8([BLOCK, "tensor"] if in_blocks else ["tensor"], "auto", checkpoint)


def _compressed_tensors(quantization: Mapping[str, Any]) -> Finder:
    if quantization.get("transform_config"):
        raise _Unsupported("transforms, which our layers do not apply")
    if (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _Unsupported("sparse storage, which our layers do not have")
    groups = list((quantization.get("config_groups") or {}).values())
    if not all(isinstance(group, Mapping) and group.get("weights") for group in groups):
        raise _Unsupported("a group that does not describe its weights")
    group_sizes = [_compressed_group_size(group["weights"]) for group in groups]
    rounds_inputs = all(group.get("input_activations") for group in groups)
    return partial(_find_fp8, group_sizes, "auto" if rounds_inputs else "unquantized")


def _compressed_group_size(weights: Mapping[str, Any]) -> GroupSize:
    kind, strategy = f"{weights.get('type')}{weights.get('num_bits')}", weights.get("strategy")
    if kind != "float8":
        raise _Unsupported(f"{kind} weights, and of compressed-tensors only FP8 is read")
    if not weights.get("symmetric", True):
        raise _Unsupported("zero points, which our FP8 does not have")
    if weights.get("actorder") in ("group", "dynamic", True):
        raise _Unsupported("groups in activation order, where ours are runs of inputs")
    if strategy == "block":
        return _block(weights.get("block_structure"))
    if strategy not in ("tensor", "channel", "group"):
        raise _Unsupported(f"the strategy {strategy!r}, which we have no scales for")
    return int(weights["group_size"]) if strategy == "group" else "row" if strategy == "channel" else "tensor"


def _block(size: object) -> GroupSize:
    if size not in (BLOCK, list(BLOCK)):
        raise _Unsupported(f"blocks of {size}, where ours are {list(BLOCK)}")
    return BLOCK


def _fp8_pairs(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    """The key of each weight's codes, and that of the scales, which multiply them whatever their name."""
    for scales in checkpoint.headers:
        if scales.endswith((".weight_scale", ".weight_scale_inv")):
            yield scales.rpartition("_scale")[0], scales
        elif scales.endswith((".scale", "_scale", "_scale_inv")):  # DeepSeek-V4's, or of stacked experts
            path, _, leaf = scales.rpartition(".")
            key = f"{path}.weight" if leaf == "scale" else scales.rpartition("_scale")[0]
            if key in checkpoint.headers and checkpoint.type_of(key) not in FLOATS:
                yield key, scales


def _find_fp8(
    group_sizes: list[GroupSize], activations: Any, checkpoint: Checkpoint
) -> Iterator[tuple[str, Packed]]:
    for key, scales in _fp8_pairs(checkpoint):
        checkpoint.expect(key, ["F8_E4M3"])
        checkpoint.expect(scales, ["F32", "BF16", "F16", "F8_E8M0"])
        shape, given = checkpoint.shape_of(key), checkpoint.shape_of(scales)
        given = torch.Size((*given, *[1] * (len(shape) - len(given))))
        group_size = next((size for size in group_sizes if scales_shape(shape, size) == given), None)
        if group_size is None:  # which this refuses
            checkpoint.expect(scales, [checkpoint.type_of(scales)], scales_shape(shape, group_sizes[0]))
        assert group_size is not None
        scheme = Scheme(weights="fp8", group_size=group_size, activations=activations)
        yield key, Packed((key, scales), scheme, shape, partial(_read_fp8, checkpoint, key, scales, given))


def _read_fp8(checkpoint: Checkpoint, key: str, scales: str, shape: torch.Size) -> CodesAndScales:
    return checkpoint.as_stored(key).view(torch.uint8), checkpoint.as_stored(scales).float().view(shape)


def _awq(quantization: Mapping[str, Any]) -> Finder:
    layout = str(quantization.get("version") or quantization.get("format") or "gemm").lower()
    if layout != "gemm":
        raise _Unsupported(f"AWQ's {layout!r} layout, and only GEMM is read")
    if (bits := quantization.get("bits", 4)) != 4:
        raise _Unsupported(f"AWQ in {bits} bits, where our integers have 4")
    if not quantization.get("zero_point", True):
        raise _Unsupported("AWQ without zero points, for which GEMM has no layout")
    size = quantization.get("group_size", 128)
    return partial(_find_awq, "row" if size == -1 else size)


def _find_awq(group_size: GroupSize, checkpoint: Checkpoint) -> Iterator[tuple[str, Packed]]:
    scheme = Scheme(weights="int4", group_size=group_size)
    for key in checkpoint.headers:
        if key.endswith(".scales") and key.removesuffix("scales") + "qweight" not in checkpoint.headers:
            raise _Unsupported(f"AWQ's scales on an activation ({key}), which our layers do not apply")
    for path in (key.removesuffix("qweight") for key in checkpoint.headers if key.endswith(".qweight")):
        codes, zeros, scales = keys = (path + "qweight", path + "qzeros", path + "scales")
        inputs, words = checkpoint.shape_of(codes)
        shape = torch.Size((words * len(AWQ_NIBBLES), inputs))
        groups = scales_shape(shape, group_size)[-1]
        checkpoint.expect(codes, ["I32"])
        checkpoint.expect(zeros, ["I32"], (groups, words))
        checkpoint.expect(scales, ["F16", "BF16"], (groups, shape[0]))  # fp32 has no room for the zero point
        yield path + "weight", Packed(keys, scheme, shape, partial(_read_awq, checkpoint, *keys))


def _read_awq(checkpoint: Checkpoint, *keys: str) -> CodesAndScales:
    def by_output(words: torch.Tensor) -> torch.Tensor:
        shifts = 4 * torch.tensor(AWQ_NIBBLES, dtype=torch.int32)
        return (words.T.contiguous()[:, None] >> shifts[:, None] & 0xF).flatten(0, 1)

    codes, zeros, scales = map(checkpoint.as_stored, keys)
    slabs = codes.split(SLAB_ROWS // len(AWQ_NIBBLES), dim=1)
    packed = torch.cat([pack(by_output(slab), get_format("int4")) for slab in slabs])
    return packed, int4.join(scales.T.contiguous(), by_output(zeros))


def _find_mxfp4(checkpoint: Checkpoint) -> Iterator[tuple[str, Packed]]:
    scheme = Scheme(weights="fp4", group_size=MX_GROUP)
    for name in (key.removesuffix("_blocks") for key in checkpoint.headers if key.endswith("_blocks")):
        blocks, scales = keys = (name + "_blocks", name + "_scales")
        *rows, groups, _ = checkpoint.shape_of(blocks)
        checkpoint.expect(blocks, ["U8"], (*rows, groups, MX_GROUP // 2))
        checkpoint.expect(scales, ["U8"], (*rows, groups))
        shape = torch.Size((*rows, groups * MX_GROUP))
        yield name, Packed(keys, scheme, shape, partial(_read_mxfp4, checkpoint, *keys))


def _read_mxfp4(checkpoint: Checkpoint, *keys: str) -> CodesAndScales:
    blocks, exponents = map(checkpoint.as_stored, keys)
    format, rows = get_format("fp4"), blocks.flatten(-2)
    slabs = rows.flatten(0, -2).split(SLAB_ROWS)
    codes = torch.cat([pack(torch.stack([slab & 0xF, slab >> 4], -1).flatten(1), format) for slab in slabs])
    scales = exponents.view(torch.float8_e8m0fnu).float()
    return codes.view(rows.shape), scales.to(format.scales_dtype(scales.shape[-1]))


METHODS: dict[str, Callable[[Mapping[str, Any]], Finder]] = {
    "fp8": _block_fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "mxfp4": lambda _: _find_mxfp4,
}
