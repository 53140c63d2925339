"""Prepares a quantized model for ZeRO-3, and shards one that is being loaded."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from ...module_inject.config import ConfigError
from ...module_inject.layers import QuantizedExperts, make_sparse
from ...module_inject.settings import Settings, without_auto
from ...module_inject.sharding import DTYPE_ANCHOR, is_sharded

OFFLOAD_MARK = "narrowcast_offload"  # on a parameter: the device that its shard was sent to


class Sharder:
    """The pipeline's sink under ZeRO-3: it casts, moves and shards each layer, as the engine would."""

    def __init__(self, model: Any, settings: Settings, dtype: torch.dtype | None) -> None:
        import deepspeed  # slow to import, and the ops do not need it
        from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32

        deepspeed.init_distributed()
        keys = settings.deepspeed.keys() & {"zero_optimization", "data_types", "aio"}
        config = without_auto({key: settings.get(key) for key in keys})
        config["train_micro_batch_size_per_gpu"] = 1
        self.swapper, self.offload = None, settings.offload
        if self.offload == "nvme":
            check_libaio()
            from .nvme import CodeSwapper

            mark_moe_blocks_as_leaves(model)
            self.swapper = CodeSwapper(model, config)
        # Given a module, zero.Init shards that, and needs no `with`. The rest joins this first parameter.
        self.seed = nn.ParameterList([torch.zeros(1)])
        zero = deepspeed.zero.Init(
            module=self.seed,
            config_dict_or_path=config,
            param_swapper=self.swapper,
            dtype=dtype or getattr(model, "dtype", None) or next(model.parameters()).dtype,
        )
        self.dtype, self.device = dtype, zero.local_device
        pattern = keep_in_fp32_pattern(model, zero.keep_in_fp32_modules, dtype)
        # Under offload, what an optimizer holds has one dtype.
        is_frozen = settings.block.training is None
        keeps = pattern is not None and (zero.remote_device is zero.local_device or is_frozen)
        self.in_fp32 = defaultdict(list)  # by module, since loading replaces the parameters
        for name, *_ in tensors_to_keep_in_fp32(model, pattern) if keeps else ():
            path, _, attribute = name.rpartition(".")
            self.in_fp32[model.get_submodule(path)].append(attribute)

    def __call__(self, layer: nn.Module) -> None:
        make_sparse(layer)  # tries out the router, which it cannot once that is sharded
        whole = [parameter for parameter in layer.parameters() if not is_sharded(parameter)]
        kept = {id(m._parameters.get(name)) for m in layer.modules() for name in self.in_fp32.get(m, ())}
        for parameter in whole:
            if self.dtype and parameter.is_floating_point():
                parameter.data = parameter.data.to(torch.float32 if id(parameter) in kept else self.dtype)
            if self.swapper:
                self.swapper.next_is_codes = parameter.dtype == torch.uint8
            self.seed[0].convert_to_zero_parameters(param_list=[parameter])
            vars(parameter)[OFFLOAD_MARK] = self.offload
        if self.swapper:
            self.swapper.next_is_codes = False
        for buffer in layer.buffers():
            buffer.data = buffer.data.to(self.device)


def check_libaio() -> None:
    from deepspeed.ops.op_builder import AsyncIOBuilder

    if not AsyncIOBuilder().is_compatible():
        raise ConfigError("DeepSpeed's offload to NVMe needs libaio; install libaio-dev")


def check_sharded(model: nn.Module, settings: Settings) -> None:
    """Refuses a sharded model that does not suit the config, since the engine takes it as it is."""
    advice = "give from_pretrained and the engine the same config"
    dtype, offload = settings.dtype, settings.offload
    if settings.stage != 3:
        raise ConfigError(f"ZeRO-3 has sharded this model, but the config is not of stage 3; {advice}")
    if dtype and dtype not in {parameter.dtype for parameter in model.parameters()}:
        raise ConfigError(f"ZeRO-3 has sharded this model in another dtype than {dtype}; {advice}")
    if offload != "auto" and any(
        vars(p).get(OFFLOAD_MARK, offload) not in (offload, "auto") for p in model.parameters()
    ):
        raise ConfigError(f"ZeRO-3 has sharded this model with another offload than {offload!r}; {advice}")


def mark_moe_blocks_as_leaves(model: nn.Module) -> None:
    """Has each MoE block gathered whole, so that all ranks fetch the same shards for any routing."""
    from deepspeed.utils import set_z3_leaf_module

    for block in model.modules():
        children = block.named_children()
        has_experts = any(name.endswith("experts") or isinstance(c, QuantizedExperts) for name, c in children)
        if has_experts and type(block).forward is not nn.Module.forward:  # a container is never called
            set_z3_leaf_module(block, True)


def put_a_float_first(model: nn.Module, dtype: torch.dtype) -> None:
    """Adds a first parameter of `dtype`. ZeRO-3 takes the model's dtype from it, and refuses uint8."""
    first = next(model.parameters())
    if not first.is_floating_point():
        anchor = nn.Parameter(torch.zeros(1, dtype=dtype, device=first.device), requires_grad=False)
        model._parameters = {DTYPE_ANCHOR: anchor, **model._parameters}
