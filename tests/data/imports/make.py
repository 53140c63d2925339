"""Writes these checkpoints with each format's own library, and the digests of the values that it reads back.

    python make.py NAME...

The libraries are no dependencies of the tests, and need different releases of compressed-tensors. They were
AutoGPTQ 0.7.1, AutoRound 0.16.1, ModelOpt 0.49.0, llm-compressor 0.15.0 with compressed-tensors 0.20.1, and
compressed-tensors 0.13.0 for `compressed_act_order`. `MODEL=name OUTPUT=folder` quantizes a real model.
"""

import hashlib
import importlib.util
import json
import os
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

REAL = os.environ.get("MODEL")
GROUP_SIZE = 128 if REAL else 32
FAMILIES = {
    "qwen3_moe": {"num_experts": 2, "moe_intermediate_size": 64},
    "granitemoe": {"num_local_experts": 2},
    "llama4_text": {"num_local_experts": 2, "intermediate_size": 32, "num_experts_per_tok": 1},
}


def digest(values):
    """Of fp32 values, with one sign of zero."""
    return hashlib.sha256((values.float() + 0).contiguous().numpy().tobytes()).hexdigest()[:16]


def original(family, dtype=torch.bfloat16):
    """A folder with the unquantized model."""
    from tokenizers import Tokenizer, models

    if REAL:
        return REAL
    sizes = {"vocab_size": 16, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "num_experts_per_tok": 2}
    sizes |= {"initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    folder, config = tempfile.mkdtemp(), AutoConfig.for_model(family, **sizes | FAMILIES[family])
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(16)}, "w0"))
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(folder)
    return folder


def tensors_in(folder):
    return {
        key: value for file in Path(folder).glob("*.safetensors") for key, value in load_file(file).items()
    }


def layers_in(folder, suffix):
    """The tensors of each layer that has one whose name ends so."""
    tensors = tensors_in(folder)
    for path in [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]:
        yield (
            path,
            {key.removeprefix(path + "."): t for key, t in tensors.items() if key.startswith(path + ".")},
        )


def weight_of(layer, tensors):
    """What a GPTQ layer multiplies by, in fp32."""
    layer.float().load_state_dict(tensors, strict=False)
    return layer(torch.eye(layer.infeatures)).T


def each_projection(folder, source, quantization, quantize):
    """Replaces each projection of `source` by the tensors that `quantize(weight, inputs)` returns."""
    tensors, values, inputs = tensors_in(source), {}, {}
    for key in [key for key in sorted(tensors) if key.endswith("_proj.weight")]:
        path, weight = key.removesuffix(".weight"), tensors.pop(key)
        # A gate and an up projection have the same inputs.
        own = inputs.setdefault(path.replace("up_", "gate_"), torch.randn(256, weight.shape[1]))
        parts, values[path] = quantize(weight, own)
        tensors |= {f"{path}.{name}": part.contiguous() for name, part in parts.items()}
    config = json.loads(Path(source, "config.json").read_text()) | {"quantization_config": quantization}
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return values.items()


def auto_gptq(folder):
    """Its model classes need an old transformers, so this calls its algorithm and its layer."""
    package = importlib.util.find_spec("auto_gptq")
    sys.modules["auto_gptq"] = importlib.util.module_from_spec(package)  # without running its __init__
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None

    def quantize(weight, inputs):
        linear = torch.nn.Linear(*weight.T.shape, bias=False).requires_grad_(False)
        linear.weight.copy_(weight)
        gptq = GPTQ(linear)
        gptq.quantizer.configure(4, perchannel=True, sym=False)
        gptq.add_batch(inputs, None)
        layer = QuantLinear(4, GROUP_SIZE, *weight.T.shape, bias=False)
        found = gptq.fasterquant(group_size=GROUP_SIZE, actorder=True)
        layer.pack(linear.half(), *found)
        parts = {name: part.clone() for name, part in layer.state_dict().items()}
        return parts, weight_of(layer, parts)

    described = {"quant_method": "gptq", "bits": 4, "group_size": GROUP_SIZE, "desc_act": True, "sym": False}
    return each_projection(folder, original("qwen3_moe", torch.float16), described, quantize)


def auto_round(family, symmetric, format, folder):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    options = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True, "enable_torch_compile": False}
    rounder = AutoRound(original(family), group_size=GROUP_SIZE, sym=symmetric, device_map="cpu", **options)
    _, written = rounder.quantize_and_save(tempfile.mkdtemp(), format=format)
    shutil.move(written if isinstance(written, str) else written[0], folder)
    packing = json.loads((folder / "config.json").read_text())["quantization_config"]["packing_format"]
    kind = (qlinear_torch_zp if packing == "auto_round:auto_gptq" else qlinear_torch).QuantLinear
    for path, own in layers_in(folder, ".qweight"):
        codes = own["qweight"]
        if "awq" in packing:
            yield path, dequantize_gemm(codes, own["qzeros"], own["scales"].float(), 4, GROUP_SIZE).T
        else:
            yield path, weight_of(kind(4, GROUP_SIZE, 8 * len(codes), codes.shape[1], False), own)


def modelopt(family, recipe, folder):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model = AutoModelForCausalLM.from_pretrained(original(family))
    mtq.quantize(model, recipe(mtq), lambda model: model(torch.randint(16, (1, 16))))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = tensors_in(folder)
    for key in [key for key in tensors if key.endswith("weight_scale")]:
        path, scales = key[: -len(".weight_scale")], tensors[key]
        codes = tensors[path] if path in tensors else tensors[path + ".weight"]
        codes, scales = (part.mT.contiguous() if part.ndim == 3 else part for part in (codes, scales))
        if codes.dtype == torch.uint8:
            q = NVFP4QTensor((*codes.shape[:-1], 2 * codes.shape[-1]), torch.float32, codes)
            yield path, q.dequantize(scale=scales, double_scale=tensors[key + "_2"], block_sizes={-1: 16})
        else:
            yield path, FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scales)


def nvfp4_with_fp8_attention(mtq):
    attention = {"quantizer_name": "*self_attn*proj*_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}}
    outputs = {"quantizer_name": "*output_quantizer", "enable": False}
    return mtq.NVFP4_DEFAULT_CFG | {"quant_cfg": [*mtq.NVFP4_DEFAULT_CFG["quant_cfg"], attention, outputs]}


def llm_compressor(family, presets, folder):
    """`presets` has a scheme for each pattern of layers."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationScheme, dequantize, preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {name: preset_name_to_scheme(name, [target]) for target, name in presets.items()}
    for group in groups.values():
        if group.weights.type == "int":
            group.weights.group_size = GROUP_SIZE
    source = original(family)
    model, recipe = AutoModelForCausalLM.from_pretrained(source), QuantizationModifier(config_groups=groups)
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(source), recipe=recipe)
    model.save_pretrained(folder)
    described = json.loads((folder / "config.json").read_text())["quantization_config"]
    schemes = [QuantizationScheme(**group) for group in described["config_groups"].values()]
    for path, own in layers_in(folder, ".weight_scale"):
        scheme = next(scheme for scheme in schemes if re.match(scheme.targets[0][3:], path))
        if own["weight_scale"].dtype == torch.bfloat16:  # so that it multiplies in fp32
            own["weight_scale"] = own["weight_scale"].float()
        if (global_scale := own.get("weight_global_scale")) is None:
            compressor = BaseCompressor.get_value_from_registry(scheme.format)
            yield path, compressor.decompress(own, scheme)["weight"]
        else:  # the steps of its decompress, which would round to bf16
            rows, pairs = own["weight_packed"].shape
            codes = unpack_fp4_from_uint8(own["weight_packed"], rows, 2 * pairs, torch.float32)
            scales = own["weight_scale"].float()
            yield path, dequantize(codes, scales, None, scheme.weights, global_scale=global_scale)


def compressed_act_order(folder):
    """Later releases have no groups in activation order."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs

    args = QuantizationArgs(num_bits=4, strategy="group", group_size=GROUP_SIZE, actorder="group")
    compressor = PackedQuantizationCompressor()

    def quantize(weight, inputs):
        perm = inputs.square().sum(0).argsort()
        g_idx, scales = (perm.argsort() // GROUP_SIZE).int(), weight[:, perm].unflatten(1, (-1, GROUP_SIZE))
        scales = scales.abs().amax(-1) / 7.5
        parts = compressor.compress_weight(weight, scales, args, g_idx=g_idx) | {"weight_g_idx": g_idx}
        values = compressor.decompress_weight(parts | {"weight_scale": scales.float()}, args)
        return parts | {"weight_scale": scales}, values

    group = {"targets": ["Linear"], "weights": args.model_dump(mode="json")}
    described = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"0": group},
    }
    return each_projection(folder, original("qwen3_moe"), described, quantize)


MIXED = {"re:.*[qkv]_proj": "FP8_DYNAMIC", "re:.*o_proj": "W4A16", "re:.*experts.*_proj": "W4A16_ASYM"}
MAKERS = {
    "gptq_act_order": auto_gptq,
    "auto_round_symmetric": partial(auto_round, "granitemoe", True, "auto_round"),
    "auto_round_awq": partial(auto_round, "qwen3_moe", False, "auto_round"),
    "auto_round_v2": partial(auto_round, "qwen3_moe", False, "auto_round:gptqmodel"),
    "modelopt_nvfp4": partial(modelopt, "granitemoe", lambda mtq: mtq.NVFP4_DEFAULT_CFG),
    "modelopt_nvfp4_llama4": partial(modelopt, "llama4_text", lambda mtq: mtq.NVFP4_DEFAULT_CFG),
    "modelopt_fp8_llama4": partial(modelopt, "llama4_text", lambda mtq: mtq.FP8_DEFAULT_CFG),
    "modelopt_mixed": partial(modelopt, "qwen3_moe", nvfp4_with_fp8_attention),
    "compressed_mixed": partial(llm_compressor, "qwen3_moe", MIXED),
    "compressed_nvfp4_llama4": partial(llm_compressor, "llama4_text", {"re:.*_proj": "NVFP4A16"}),
    "compressed_act_order": compressed_act_order,
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        folder = Path(os.environ.get("OUTPUT", Path(__file__).parent), name)
        shutil.rmtree(folder, ignore_errors=True)
        digests = {path: digest(values.detach()) for path, values in MAKERS[name](folder)}
        for file in folder.iterdir():
            if not file.name.startswith(("model", "config", "hf_quant")):
                shutil.rmtree(file) if file.is_dir() else file.unlink()
        (folder / "digests.json").write_text(json.dumps(digests, indent=2, sort_keys=True) + "\n")
