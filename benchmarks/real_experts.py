"""Checks the GPU kernels against the CPU reference on a real model's experts and real activations.

python benchmarks/real_experts.py capture experts.safetensors   # needs the model, but no GPU
python benchmarks/real_experts.py compare experts.safetensors   # needs a GPU, but not the model
"""

import argparse

import torch
from safetensors.torch import load_file, save_file

from narrowcast import ops
from timing import check_close, print_header, print_row

MODEL, LAYER, EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 8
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


def run(
    tensors: dict[str, torch.Tensor], format: str, activations: str
) -> tuple[str, torch.Tensor, torch.Tensor]:
    """The kernel, the first projection of every token by every expert, and the layer's output."""
    x, gate_up, down = (
        tensors["x"],
        ops.quantize(tensors["gate_up"], format),
        ops.quantize(tensors["down"], format),
    )
    sizes = torch.full((EXPERTS,), len(x), device=x.device)
    return (
        ops.select_kernel(gate_up, activations=activations).name,
        ops.grouped_gemm(x.repeat(EXPERTS, 1), gate_up, sizes, activations=activations).cpu(),
        ops.moe(x, gate_up, down, tensors["ids"], tensors["weights"], activations=activations).cpu(),
    )


def compare(path: str) -> None:
    print_header("weights", "activations", "kernel", "relative error of one GEMM", "of the layer")
    for format, activations in (("fp8", "fp8"), ("fp8", "unquantized"), ("fp6", "unquantized")):
        _, expected_gemm, expected_layer = run(load_file(path), format, activations)
        kernel, gemm, layer = run(load_file(path, device="cuda"), format, activations)
        # In the layer, a difference in the last bit can move a value to the next FP8 code.
        errors = (
            check_close(kernel, gemm, expected_gemm, 0.004),
            check_close(kernel, layer, expected_layer, 0.02),
        )
        print_row([format, activations, kernel, *(f"{error:.1e}" for error in errors)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("capture", "compare"))
    parser.add_argument("file")
    args = parser.parse_args()
    with torch.no_grad():
        (capture if args.step == "capture" else compare)(args.file)
