"""The DeepSpeed settings that cannot be combined with the block."""

from collections.abc import Callable
from typing import Any

from .config import BLOCK

OTHER_TP_SIZES = ("tensor_parallel.tp_size", "tensor_parallel.tp.tp_size", "tp.tp_size", "mp_size")
# Keys of `deepspeed.init_inference` that change its results, and that our engines would pass over.
OTHER_ENGINES_KEYS = {
    "dtype": 'enable "bf16" or "fp16"',
    "quant": f'name a format in the "{BLOCK}" block',
    "zero": 'write "zero_optimization"',
    **dict.fromkeys(("moe", "ep_size"), "build the model with deepspeed.moe's ep_size"),
    **dict.fromkeys(("replace_with_kernel_inject", "kernel_inject", "injection_policy"), "remove it"),
}

# A DeepSpeed setting, the values of it that cannot work, and why.
Conflict = tuple[str, Callable[[Any], bool], str]
CONFLICTS: tuple[Conflict, ...] = (
    ("quantization.subchannel.enabled", bool, "both would claim the same layers"),
    *(
        (key, lambda size: size not in (0, 1), "only tensor_parallel.autotp_size splits our layers")
        for key in OTHER_TP_SIZES
    ),
    ("hybrid_engine.enabled", bool, "its kernels read the weights in 16 bits"),
    ("weight_quantization", bool, "it would quantize the weights twice"),
    ("zero_optimization.zero_quantized_weights", bool, "it would quantize the weights twice"),
    ("zero_optimization.zero_quantized_nontrainable_weights", bool, "it would quantize the weights twice"),
)
SPLIT_CONFLICTS: tuple[Conflict, ...] = (
    ("zero_optimization.stage", lambda stage: stage == 3, "the model is split over the ranks already"),
    ("use_data_before_expert_parallelism", bool, "neighbouring ranks share a packed model"),
    ("sequence_parallel_size", lambda size: size not in (0, 1), "the model is split over the ranks already"),
    ("checkpoint.load_universal", bool, "a split model resumes from its own checkpoints"),
)
ZENFLOW_CONFLICT: Conflict = (
    "zero_optimization.zenflow",
    lambda _: True,
    "it changes the weights between optimizer steps",
)
OWN_MATMULS = "AutoEP then allows only its own matmuls"
AUTO_EP_CONFLICTS: tuple[Conflict, ...] = (
    ("expert_parallel.gate_up_impl", lambda name: name == "fused", OWN_MATMULS),
    ("expert_parallel.row_weighting_impl", lambda name: name == "activation", OWN_MATMULS),
    ("expert_parallel.overlap_weight_grad", bool, OWN_MATMULS),
    ("expert_parallel.deferred_dw_flush_period", lambda period: period != 1, OWN_MATMULS),
)
