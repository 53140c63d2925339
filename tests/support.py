"""Oracles and small models that several test files share."""

import copy
import time
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

from narrowcast import ops
from narrowcast.module_inject.layers.base import QuantizedLayer
from narrowcast.op_builder.all_ops import QuantizerBuilder
from narrowcast.ops.gemm import PackedWeight
from narrowcast.ops.gemm.kernels.mixed_input import as_multiplied
from narrowcast.ops.quant import nvfp4

ROOT = Path(__file__).resolve().parents[1]
needs_nvcc = pytest.mark.skipif(not QuantizerBuilder([80]).is_compatible(), reason="needs nvcc")

# name: (bits, largest value, ml_dtypes' type)
FORMATS = {
    "fp8_e4m3": (8, 448, ml_dtypes.float8_e4m3fn),
    "fp8_e5m2": (8, 57344, ml_dtypes.float8_e5m2),
    "fp6_e3m2": (6, 28, ml_dtypes.float6_e3m2fn),
    "fp6_e2m3": (6, 7.5, ml_dtypes.float6_e2m3fn),
    "fp4_e2m1": (4, 6, ml_dtypes.float4_e2m1fn),
    "fp12_e4m7": (12, 510, None),
}
BITS = {name: bits for name, (bits, *_) in FORMATS.items()} | {"int4": 4}
FP12_MAGNITUDES = np.array(
    [m * 2.0**-13 for m in range(128)]
    + [(128 + m) * 2.0 ** (e - 14) for e in range(1, 16) for m in range(128)]
)


def expected_codes(values, format):
    """The nearest codes, ties to even, of fp32 values in the format's range."""
    if format != "fp12_e4m7":
        return values.astype(FORMATS[format][2]).view(np.uint8).astype(np.int64)
    above = np.searchsorted(FP12_MAGNITUDES, np.abs(values)).clip(1, 2047)
    middle = (FP12_MAGNITUDES[above - 1] + FP12_MAGNITUDES[above]) / 2
    up = (np.abs(values) > middle) | ((np.abs(values) == middle) & (above % 2 == 0))
    return above - 1 + up + 2048 * np.signbit(values)


def code_values(codes, format):
    if format != "fp12_e4m7":
        return codes.astype(np.uint8).view(FORMATS[format][2]).astype(np.float32)
    return (FP12_MAGNITUDES[codes % 2048] * np.where(codes < 2048, 1, -1)).astype(np.float32)


def bit_positions(bits, columns):
    """[columns, bits]: where in its row each bit of each code is stored."""
    column, bit = np.ogrid[:columns, :bits]
    if bits not in (4, 6) or columns % (32 if bits == 4 else 64):
        return column * bits + bit
    run, strand, in_strand = column // 32, column % 8, column % 32 // 8 * bits + bit
    if bits == 4:
        return 128 * run + 16 * strand + in_strand
    low = 128 * (run % 2) + 16 * strand + in_strand
    third_byte = 8 * (32 + 2 * strand + run % 2) + in_strand - 16
    return 384 * (run // 2) + np.where(in_strand < 16, low, third_byte)


def unpacked_codes(q):
    bits = BITS[q.format]
    stream = np.unpackbits(q.codes.cpu().numpy(), axis=-1, bitorder="little")
    return stream[..., bit_positions(bits, q.shape[-1])] @ (1 << np.arange(bits))


def scales_and_zeros(q):
    """Of an int4 tensor."""
    words = q.scales.cpu().numpy().view(np.uint32)
    return (words // 16 * 16).view(np.float32), (words % 16).astype(np.float32)


def quantized_as_imported(weights, format, group_size=None):
    """nvfp4 has one group size. Each row gets a global scale of its own, which multiplies or divides."""
    if format != "nvfp4":
        return ops.quantize(weights, format, group_size)
    q = ops.quantize(weights, format)
    global_scales = nvfp4.split(q.scales, q.shape[-1])[1]
    global_scales *= torch.rand_like(global_scales) + 0.5
    global_scales.copy_(global_scales.where(torch.rand_like(global_scales) < 0.5, -1 / global_scales))
    return q


def drawn_once(make):
    """Caches a maker of random operands on the CPU, where to quantize them takes longer than to test them.

    Its results, and the random numbers after them, are those of a fresh call.
    """
    made = {}

    def draw(device, *args, **kwargs):
        if device != "cpu":
            return make(device, *args, **kwargs)
        key = args, *kwargs.items(), torch.get_rng_state().numpy().tobytes()
        if key not in made:
            made[key] = make(device, *args, **kwargs), torch.get_rng_state()
        torch.set_rng_state(made[key][1])
        return copy.deepcopy(made[key][0])

    return draw


def rounded_to_e4m3(values):
    """Products of codes and group scales as they meet FP8 activations: through fp16, at any exponent."""
    mantissas, exponents = np.frexp(values.cpu().numpy())
    rounded = mantissas.astype(np.float16).astype(ml_dtypes.float8_e4m3fn).astype(np.float64)
    return torch.from_numpy(np.ldexp(rounded, exponents)).to(values.device)


def exact(x):
    return (ops.dequantize(x, torch.float32) if isinstance(x, ops.QuantizedTensor) else x).double()


def as_the_kernel_sees(x, q, **options):
    """Both operands in float64, rounded first as the chosen kernel rounds them."""
    layout = PackedWeight(q, **options).plan(x, x.shape[:-1].numel()).input_layout
    if layout is None:
        return exact(x), exact(q)
    in_blocks = q.format == "fp8_e4m3" and q.group_size == (128, 128)
    rows = ops.quantize(x, "fp8", 128 if in_blocks else "row")
    return exact(rows), exact(as_multiplied(q) if layout.interleaved else q)


def run_tiled(kernel, tiling, operands, activation=None):
    """Runs one of our kernels under a tiling that it might not choose."""
    plan = PackedWeight(operands.weight, kernel=kernel).plan(operands.x, operands.x.shape[0], activation)
    assert plan.fuses_activation == (activation is not None)
    return plan._replace(tiling=tiling).run(operands)


def gpt_oss_gate(both):
    gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    return (up + 1) * gate / (1 + torch.exp(-1.702 * gate))


def in_halves(activation):
    return lambda both: activation(both.chunk(2, -1)[0]) * both.chunk(2, -1)[1]


STOCK_GATES = {
    "silu": in_halves(torch.nn.SiLU()),
    "gelu": in_halves(torch.nn.GELU()),
    "gelu_tanh": in_halves(torch.nn.GELU("tanh")),
    "gpt_oss": gpt_oss_gate,
}


def loop_of_matmuls(x, weights, sizes, biases=None):
    biases = [0] * len(sizes) if biases is None else biases
    groups = zip(x[: sum(sizes)].split(sizes), weights, biases, strict=True)
    parts = [rows @ weight.T + bias for rows, weight, bias in groups]
    return torch.cat([*parts, x.new_zeros(len(x) - sum(sizes), weights.shape[1])])


def relative_error(given, expected):
    return ((given.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-300)).item()


def assert_matmul_close(given, expected):
    """Row by row, so that one wrong row cannot hide. Rounding operands and result to bf16 costs 0.3%."""
    assert given.shape == expected.shape
    errors, norms = (given.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (errors <= 0.01 * norms).all(), f"worst row: {(errors / norms).nan_to_num(0).max():.4f}"
    assert relative_error(given, expected) < 0.004


def assert_rows_within_rounding(given, expected):
    """No row is further off than rounding each of its values could take it."""
    assert ((given - expected).norm(dim=1) <= torch.finfo(given.dtype).eps / 2 * expected.norm(dim=1)).all()


def snapshot(model):
    return [type(module) for module in model.modules()], copy.deepcopy(model.state_dict())


def assert_unchanged(model, before):
    assert [type(module) for module in model.modules()] == before[0]
    torch.testing.assert_close(model.state_dict(), before[1], rtol=0, atol=0, equal_nan=True)


def quantized_names(model):
    layers = [(name, module) for name, module in model.named_modules() if isinstance(module, QuantizedLayer)]
    return {f"{name}.{weight}".lstrip(".") for name, layer in layers for weight in layer.storage}


def load_rounded_weights(plain, quantized):
    """Gives the stock model `plain` the values that its quantized copy holds."""
    for name in quantized_names(quantized):
        path, _, attribute = name.rpartition(".")
        layer = quantized.get_submodule(path)
        weight = ops.dequantize(layer.quantized(attribute), torch.float32)
        plain.get_parameter(name).data.copy_(layer.as_original(attribute, weight))
    return plain


FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "intermediate_size": 64},
    "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 64},
    "deepseek_v3": {
        **{"n_routed_experts": 4, "moe_intermediate_size": 32, "first_k_dense_replace": 1, "n_group": 1},
        **{"topk_group": 1, "q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4},
        **{"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    },
}


def tiny_model(family="qwen3_moe", dtype=torch.bfloat16, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    common = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
    common |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    common |= {"initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **common | FAMILIES.get(family, {}) | settings)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model.to(dtype).eval()


class PoolOnCpu:
    """Stands in for a GraphPool. A replay runs the step again, so only a GPU shows what a graph froze."""

    generator = torch.default_generator
    is_possible_on = serves = staticmethod(lambda device: True)
    capturing = nullcontext
    rehearse = staticmethod(lambda call: call())

    def __init__(self, device):
        pass

    def capture(self, step, examples):
        return lambda tensors: [result.detach().clone() for result in step(tensors)]


def save_word_tokenizer(folder):
    """The word w5 is token 5."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(128)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def assert_needs_every_rank(call):
    """Makes `call` on rank 0 alone, while the others wait in a barrier."""
    if torch.distributed.get_rank() == 0:
        soon = mock.patch("narrowcast.integrations.ranks.RANK_0_TIMEOUT", timedelta(seconds=0.2))
        with soon, pytest.raises(RuntimeError, match="call it on every rank"):
            call()
    torch.distributed.barrier()


def finish_rank(folder, rank):
    (folder / f"rank{rank}.done").touch()
    # Gloo's threads need the GIL to drop the last collective's tensors, and abort a Python that is shutting
    # down. Nothing joins them: DeepSpeed keeps the groups alive past destroy_process_group.
    time.sleep(1)
