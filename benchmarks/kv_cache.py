"""Decode attention to a quantized KV cache, and dequantizing one, beside PyTorch and FBGEMM, in microseconds.

python benchmarks/kv_cache.py [--results FOLDER]
"""

import argparse
import importlib
import importlib.util
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from narrowcast import compat, ops
from tables import Table, add_results_option
from timing import Call, check_close, microseconds

# batch, tokens, query heads, KV heads, head size
SHAPES = [
    (32, 8192, 32, 8, 128),
    (24, 8192, 32, 8, 128),  # a block for each KV head would fill the card unevenly
    (1, 32768, 32, 8, 128),
    (8, 2048, 32, 4, 128),
    (100, 1024, 16, 8, 64),
    (16, 8192, 16, 8, 256),
]
FORMATS = {"fp8": 0.06, "int4": 0.2}  # and how far quantizing may take attention from bf16's
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
FBGEMM_SPLITS, FBGEMM_TOKENS = (4, 8, 16, 32), 16384


def stock_attention(
    backend: SDPBackend, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(query[:, :, None], keys, values, enable_gqa=True)[:, :, 0]


def fbgemm_rows(x: torch.Tensor, format: str) -> torch.Tensor:
    """In its layout, with one group."""
    x = x.float()
    low, high = x.aminmax(dim=-1, keepdim=True)
    if format == "fp8":
        scale, shift = torch.maximum(-low, high) / 448, 0 * low
        codes = (x / scale).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        scale, shift = (high - low) / 15, low
        nibbles = ((x - low) / scale).round().byte()
        codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    return torch.cat([torch.cat([scale, shift], -1).half().view(torch.uint8), codes], -1)


def fbgemm_attention(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, format: str, splits: int
) -> Call:
    """It takes one KV head, so the heads are folded into the batch."""
    batch, heads, tokens, head_size = keys.shape
    rows = [fbgemm_rows(t.flatten(0, 1)[:, :, None], format) for t in (keys, values)]
    last = torch.full((batch * heads,), tokens - 1, dtype=torch.int32, device="cuda")
    arguments = query.view(batch * heads, 1, -1, head_size), *rows, last, head_size**-0.5, splits, 1, True
    return lambda: torch.ops.fbgemm.gqa_attn_splitk(*arguments, 1 if format == "fp8" else 2)[0].view_as(query)


def time_attention(shape: tuple[int, ...], with_fbgemm: bool) -> list[object]:
    batch, tokens, query_heads, heads, head_size = shape
    draw = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    query, (keys, values) = draw(batch, query_heads, head_size), draw(2, batch, heads, tokens, head_size)
    lengths = torch.full((batch,), tokens, dtype=torch.int32, device="cuda")
    calls: dict[str, Call] = {
        n: partial(stock_attention, b, query, keys, values) for n, b in BACKENDS.items()
    }
    expected, shares = calls["flash"](), {}
    try:
        calls["cuDNN"]()
    except RuntimeError:  # it lacks some head sizes
        del calls["cuDNN"]
    for format, tolerance in FORMATS.items():
        cache = ops.KVCache.contiguous(format, batch, heads, tokens, head_size, "cuda")
        cache.block_table.copy_(torch.randperm(cache.block_table.numel()).view(batch, -1))
        ops.append_kv(cache, keys, values, 0 * lengths)
        shares[format] = cache.nbytes / (2 * keys.nbytes)
        own: dict[str, Call] = {format: partial(ops.decode_attention, query, cache, lengths)}
        for splits in FBGEMM_SPLITS if with_fbgemm and head_size == 128 and tokens <= FBGEMM_TOKENS else ():
            own[f"FBGEMM {format} {splits}"] = fbgemm_attention(query, keys, values, format, splits)
        for name, call in own.items():
            check_close(name, call(), expected, tolerance)
        calls |= own
    times = microseconds(calls)
    bf16, cells = min(times[name] for name in BACKENDS if name in times), []
    for format in FORMATS:
        peer = min(
            (time for name, time in times.items() if name.startswith(f"FBGEMM {format}")), default=None
        )
        cells += [
            f"{times[format]:.1f}",
            f"{bf16 / times[format]:.2f}",
            f"{peer:.0f}" if peer else "",
            f"{shares[format]:.1%}",
        ]
    return [*shape, f"{bf16:.1f}", *cells]


def time_conversions(format: str, with_fbgemm: bool) -> list[object]:
    batch, tokens, _, heads, head_size = SHAPES[0]
    both = torch.randn(2, batch, tokens, heads, head_size, device="cuda", dtype=torch.bfloat16)
    lengths, name = (
        torch.full((batch,), tokens, dtype=torch.int32, device="cuda"),
        f"dequantize_{format}_cache",
    )
    rows, cache = (
        [fbgemm_rows(side, format) for side in both],
        ops.KVCache.contiguous(format, batch, heads, tokens, head_size, "cuda"),
    )
    calls: dict[str, Call] = {
        "append": partial(ops.append_kv, cache, *both.transpose(2, 3), 0 * lengths),
        "own": partial(ops.dequantize_kv, cache, lengths),
        "compat": partial(getattr(compat, name), *rows, lengths),
    }
    calls["append"]()
    check_close("dequantize_kv", calls["own"]()[1], both[1].transpose(1, 2), FORMATS[format])
    if with_fbgemm:
        calls["FBGEMM"] = partial(getattr(torch.ops.fbgemm, name), *rows, lengths)
        check_close(name, calls["compat"]()[1], calls["FBGEMM"]()[1], 0.002)
    return [format, *(f"{time:.0f}" for time in microseconds(calls).values())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_results_option(parser)
    folder = parser.parse_args().results
    torch.manual_seed(0)
    with_fbgemm = importlib.util.find_spec("fbgemm_gpu") is not None
    if with_fbgemm:
        importlib.import_module("fbgemm_gpu.experimental.gen_ai")
    print(torch.cuda.get_device_name())
    sizes = "batch", "tokens", "query heads", "KV heads", "head size"
    columns = (format + more for format in FORMATS for more in ("", " against bf16", " FBGEMM", " bytes"))
    table = Table(folder, "kv_cache_attention", *sizes, "bf16", *columns)
    for shape in SHAPES:
        table.add(*time_attention(shape, with_fbgemm))
    peers = ["FBGEMM"] * with_fbgemm
    table = Table(folder, "kv_cache_conversions", "format", "append_kv", "dequantize_kv", "compat", *peers)
    for format in FORMATS:
        table.add(*time_conversions(format, with_fbgemm))


if __name__ == "__main__":
    main()
