"""A Linear layer in each format beside PyTorch's bf16 and Humming's, in microseconds, bf16 in and out.

python benchmarks/linear.py [--tokens 1 16]
"""

import argparse
import importlib
import importlib.util
from collections import defaultdict
from functools import partial
from statistics import geometric_mean

import torch
import torch.nn.functional as F

from narrowcast import ops
from narrowcast.ops.grouping import GroupSize
from timing import WORKLOADS, Call, check_close, microseconds, print_header, print_row, roofline_microseconds

# Our format: the group size that both get, and Humming's name for the format.
FORMATS: dict[str, tuple[GroupSize, str]] = {
    "fp8": ("row", "float8e4m3"),
    "fp6": ("row", "float6e3m2"),
    "fp4": (128, "float4e2m1"),
}


def humming_layer(weight: torch.Tensor, group_size: GroupSize, dtype: str) -> torch.nn.Module:
    layer = importlib.import_module("humming.layer").HummingLayer(
        shape_n=weight.shape[0],
        shape_k=weight.shape[1],
        torch_dtype=weight.dtype,
        weight_config={"dtype": dtype, "group_size": 0 if group_size == "row" else group_size},
    )
    layer.cuda().load_from_unquantized(weight)
    layer.transform()
    return layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=WORKLOADS["dense_tokens"])
    args = parser.parse_args()
    has_humming = importlib.util.find_spec("humming") is not None
    print(f"{torch.cuda.get_device_name()}; Humming is {'' if has_humming else 'not '}installed")

    torch.manual_seed(0)
    shares: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for shape in WORKLOADS["dense_out_in"]:
        weight = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        layers, nbytes = {"bf16": partial(F.linear, weight=weight)}, {"bf16": weight.nbytes}
        for format, (group_size, humming_name) in FORMATS.items():
            q = ops.quantize(weight, format, group_size)
            layers[format], nbytes[format] = partial(ops.linear, q=q), q.nbytes
            if has_humming:
                layers[f"{format} Humming"] = humming_layer(weight, group_size, humming_name)
        if not shares:
            print_header("out x in", "tokens", *layers)
        for tokens in args.tokens:
            x = torch.randn(tokens, shape[1], device="cuda", dtype=torch.bfloat16)
            calls: dict[str, Call] = {name: partial(layer, x) for name, layer in layers.items()}
            for name, layer in layers.items():
                check_close(name, layer(x), F.linear(x, weight), 0.16)
            times = microseconds(calls)
            print_row([f"{shape[0]} x {shape[1]}", tokens, *(f"{time:.0f}" for time in times.values())])
            for name, time in times.items():
                roofline = roofline_microseconds(nbytes[name.split()[0]], 2 * tokens * weight.numel())
                shares[name][tokens].append(roofline / time)

    print_header("share of the roofline", *map(str, args.tokens))
    for name, by_tokens in shares.items():
        print_row([name, *(f"{geometric_mean(values):.2f}" for values in by_tokens.values())])


if __name__ == "__main__":
    main()
