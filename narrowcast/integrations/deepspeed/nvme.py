"""ZeRO-3's offload to NVMe, for packed weights.

A swapper has buffers of one dtype, and would silently cast the others to it. So this one holds bytes, and
takes only the codes. Scales and unquantized parameters stay in host memory.
"""

import copy
import fcntl
import itertools
import shutil
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import AsyncPartitionedParameterSwapper
from deepspeed.utils import z3_leaf_module
from torch import distributed, nn, uint8


class CodeSwapper(AsyncPartitionedParameterSwapper):  # type: ignore[misc]
    next_is_codes = False  # set by whoever shards a parameter, since ZeRO asks by size alone

    def __init__(self, model: nn.Module, config: Mapping[str, Any]) -> None:
        """Sizes the buffers for `model`, quantized or not, whose leaves are marked already."""
        parsed = DeepSpeedConfig(copy.deepcopy(config))
        offload = parsed.zero_config.offload_param
        # DeepSpeed asserts if a shard outgrows a buffer, or a leaf the number of buffers.
        largest = max(parameter.numel() for parameter in model.parameters())
        offload.buffer_size = max(offload.buffer_size, -(-largest // distributed.get_world_size()))
        for leaf in filter(z3_leaf_module, model.modules()):
            matrices = sum(p.ndim > 1 and not name.endswith("_scales") for name, p in leaf.named_parameters())
            offload.buffer_count = max(offload.buffer_count, matrices)
        offload.nvme_path, lock = claim_folder(Path(offload.nvme_path))
        weakref.finalize(self, _release, offload.nvme_path, lock)
        super().__init__(parsed, uint8)

    def swappable_tensor(self, param: Any = None, numel: int | None = None) -> bool:
        holds_codes = self.next_is_codes if param is None else param.dtype == uint8
        return holds_codes and bool(super().swappable_tensor(param, numel))


def claim_folder(nvme_path: Path) -> tuple[Path, IO[str]]:
    """The first folder that no live swapper holds, and its lock.

    DeepSpeed empties a swapper's folder, and names its files alike in every job. The lock dies with its
    process, so the next job reclaims the space of one that was killed.
    """
    nvme_path.mkdir(parents=True, exist_ok=True)
    for index in itertools.count():
        folder = nvme_path.resolve() / f"narrowcast-{index}"
        lock = folder.with_suffix(".lock").open("a")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            break
    shutil.rmtree(folder / "zero_stage_3", ignore_errors=True)  # which may hold another rank's old files
    return folder, lock


def _release(folder: Path, lock: IO[str]) -> None:
    shutil.rmtree(folder / "zero_stage_3", ignore_errors=True)
    lock.close()
