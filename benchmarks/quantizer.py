"""Our quantizer beside DeepSpeed's FP_Quantize, in TB/s read plus written.

python benchmarks/quantizer.py [--results FOLDER]
"""

import argparse
from functools import partial

import torch
from deepspeed.ops.op_builder import FPQuantizerBuilder

from narrowcast import ops
from narrowcast.ops.quant import GroupSize, get_format
from tables import Table, add_results_option
from timing import Call, check_close, microseconds

SHAPE = (32, 4096, 4096)
CASES: list[tuple[str, GroupSize]] = [
    *((format, 128) for format in ("fp8", "fp6", "fp4", "fp12")),
    *((format, 512) for format in ("fp8", "fp6")),
    *(("fp8", group_size) for group_size in ("row", (128, 128), "tensor")),
]
STEPS = ("quantize", "dequantize", "selective")


def deepspeed_calls(x: torch.Tensor, indexes: torch.Tensor, format: str, group_size: int) -> dict[str, Call]:
    """Its kernels alone, without the buffers that its Python class fills first."""
    op, spec = FPQuantizerBuilder().load(verbose=False), get_format(format)
    packed = x.new_empty(x.numel() // group_size, spec.row_bytes(group_size) + 4, dtype=torch.uint8)
    whole, part = torch.empty_like(x), torch.empty_like(x[indexes])
    layout = (group_size, spec.mantissa_bits, spec.exponent_bits)
    calls: dict[str, Call] = {
        "quantize": partial(op.quantize, packed, x, group_size, False, spec.bits, spec.mantissa_bits),
        "dequantize": partial(op.dequantize, whole, packed, *layout),
        "selective": partial(op.selective_dequantize, part, packed, indexes, *layout),
    }
    for call in calls.values():
        call()
    check_close("DeepSpeed's dequantize", whole, x, 0.15)
    check_close("DeepSpeed's selective dequantize", part, x[indexes], 0.15)
    return calls


def measure(x: torch.Tensor, indexes: torch.Tensor, format: str, group_size: GroupSize) -> list[str]:
    q = ops.quantize(x, format, group_size)
    check_close("dequantize", ops.dequantize(q), x, 0.15)
    check_close("selective dequantize", ops.selective_dequantize(q, indexes), x[indexes], 0.15)
    ours: dict[str, Call] = {
        "quantize": partial(ops.quantize, x, format, group_size),
        "dequantize": partial(ops.dequantize, q),
        "selective": partial(ops.selective_dequantize, q, indexes),
    }
    has_peer = isinstance(group_size, int) and format != "fp4"  # FP_Quantize defines no range for 4 bits
    peer = deepspeed_calls(x, indexes, format, int(group_size)) if has_peer else {}
    cells = []
    for step in STEPS:
        times = microseconds({"ours": ours[step]} | ({"peer": peer[step]} if peer else {}))
        moved = (x.nbytes + q.nbytes) * (len(indexes) / len(x) if step == "selective" else 1)
        cells += [f"{moved / times[who] / 1e6:.2f}" if who in times else "" for who in ("ours", "peer")]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_results_option(parser)
    folder = parser.parse_args().results
    torch.manual_seed(0)
    x = torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16)
    indexes = torch.randperm(len(x), device="cuda", dtype=torch.int32)[:8]
    print(f"{torch.cuda.get_device_name()}: bf16 {list(SHAPE)}, selecting {len(indexes)} slices")
    columns = (heading for step in STEPS for heading in (step, f"DeepSpeed {step}"))
    table = Table(folder, "quantizer", "format", "group", *columns)
    for format, group_size in CASES:
        table.add(format, group_size, *measure(x, indexes, format, group_size))


if __name__ == "__main__":
    main()
