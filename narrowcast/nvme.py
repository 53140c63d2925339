"""ZeRO-3's offload to NVMe, for packed weights.

A swapper has buffers of one dtype, and would silently cast the others to it. So this one holds bytes, and
takes only the codes. Scales and unquantized parameters stay in host memory.
"""

import copy
from collections.abc import Mapping
from typing import Any

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import AsyncPartitionedParameterSwapper
from deepspeed.utils import z3_leaf_module
from torch import distributed, nn, uint8


class CodeSwapper(AsyncPartitionedParameterSwapper):  # type: ignore[misc]
    takes_the_next = False  # ZeRO asks by size alone, so whoever shards a parameter says whether it is codes

    def __init__(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        """The model may be quantized or not, and its leaves must be marked."""
        parsed = DeepSpeedConfig(copy.deepcopy(config))
        offload = parsed.zero_config.offload_param
        # DeepSpeed asserts if a shard outgrows a buffer, or a leaf the number of buffers.
        largest = max(parameter.numel() for parameter in model.parameters())
        offload.buffer_size = max(offload.buffer_size, -(-largest // distributed.get_world_size()))
        for leaf in filter(z3_leaf_module, model.modules()):
            matrices = sum(p.ndim > 1 and not name.endswith("_scales") for name, p in leaf.named_parameters())
            offload.buffer_count = max(offload.buffer_count, matrices)
        super().__init__(parsed, uint8)

    def swappable_tensor(self, param: Any = None, numel: int | None = None) -> bool:
        holds_codes = self.takes_the_next if param is None else param.dtype == uint8
        return holds_codes and bool(super().swappable_tensor(param, numel))
