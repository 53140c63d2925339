"""Checks the GPU kernels against the CPU reference on a real model's experts and real activations.

python benchmarks/real_experts.py capture experts.safetensors   # needs the model, but no GPU
python benchmarks/real_experts.py compare experts.safetensors   # needs a GPU, but not the model
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from narrowcast import ops
from tables import Table, add_results_option
from timing import check_close

MODEL, LAYER, EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 8
CASES = [
    ("fp8", "fp8", "fp8_wgmma"),
    ("fp8", "unquantized", "widening_mma"),
    ("fp6", "unquantized", "widening_mma"),
    ("fp6", "unquantized", "widening_wgmma"),
    ("int4", "unquantized", "widening_wgmma"),
    ("fp6", "unquantized", "dequantize_matmul"),
]
TEXT = (
    "A mixture-of-experts layer sends each token to a few of its experts, so a model can hold many more "
    "parameters than it uses for any one word. In 1991, Jacobs and his colleagues trained four small "
    "networks to tell vowels apart.\ndef mean(values):\n    return sum(values) / len(values)\n"
    "Wie spät ist es in Zürich?"
)


def capture(path: str) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    experts = model.model.layers[LAYER].block_sparse_moe.experts
    # The other experts' ids stay in the routing, and count as another rank's.
    tensors = {"gate_up": experts.gate_up_proj[:EXPERTS], "down": experts.down_proj[:EXPERTS]}
    experts.register_forward_pre_hook(
        lambda _, inputs: tensors.update(zip(("x", "ids", "weights"), inputs, strict=True))
    )
    model(AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)


def run(tensors: dict[str, torch.Tensor], format: str, **options: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The first projection of every token by every expert, and the layer's output."""
    x, ids, weights = tensors["x"], tensors["ids"], tensors["weights"]
    gate_up, down = ops.quantize(tensors["gate_up"], format), ops.quantize(tensors["down"], format)
    sizes = torch.full((EXPERTS,), len(x), device=x.device)
    gemm = ops.grouped_gemm(x.repeat(EXPERTS, 1), gate_up, sizes, **options)
    return gemm.cpu(), ops.moe(x, gate_up, down, ids, weights, **options).cpu()


def compare(path: str, folder: Path | None) -> None:
    table = Table(folder, "real_experts", "weights", "activations", "kernel", "one GEMM", "the layer")
    for format, activations, kernel in CASES:
        expected = run(load_file(path), format, activations=activations)
        gemm, layer = run(load_file(path, device="cuda"), format, activations=activations, kernel=kernel)
        # In the layer, a difference in the last bit can move a value to the next FP8 code.
        errors = check_close(kernel, gemm, expected[0], 0.004), check_close(kernel, layer, expected[1], 0.02)
        table.add(format, activations, kernel, *(f"{error:.1e}" for error in errors))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("capture", "compare"))
    parser.add_argument("file")
    add_results_option(parser)
    args = parser.parse_args()
    with torch.no_grad():
        if args.step == "capture":
            capture(args.file)
        else:
            compare(args.file, args.results)
