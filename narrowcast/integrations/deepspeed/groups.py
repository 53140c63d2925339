"""DeepSpeed's groups of ranks, for a model that narrowcast splits."""

import os
import signal
import sys
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from ...module_inject.config import ConfigError
from ...module_inject.parallel import Group
from ...module_inject.settings import Parallelism
from ..ranks import RANK_VARIABLES, check_all_ranks_call, count_ranks

EXIT_SECONDS = 30  # that a rank has to exit after an uncaught error


def join_group(parallelism: Parallelism, device: torch.device) -> Group:
    """This rank and its neighbours. Every rank must make the call.

    Tensor parallelism too takes a group of experts, since DeepSpeed then knows which ranks are replicas.
    """
    import deepspeed
    from deepspeed.utils import groups

    size = parallelism.size
    if dist.is_initialized() or any(name in os.environ for name in RANK_VARIABLES):
        deepspeed.init_distributed()
    if (ranks := count_ranks()[0]) % size:
        raise ConfigError(
            f"{parallelism} needs a multiple of {size} ranks, but the job has {ranks}; "
            f"start the script with `deepspeed --num_gpus {size} script.py`"
        )
    check_all_ranks_call(f"loading with {parallelism.key}")
    _limit_the_time_to_exit()
    if device.type == "cuda":  # as the engine would, later; NCCL sends objects through the current device
        torch.cuda.set_device(device)
    groups._create_expert_and_data_parallel(size)
    process_group = groups._get_expert_parallel_group(name := f"ep_size_{size}")
    return Group(process_group, dist.get_rank(process_group), size, name, device)


@cache
def _limit_the_time_to_exit() -> None:
    """The launcher ends a job once a rank exits, but a failed one's shutdown may wait for the others."""
    report = sys.excepthook

    def report_and_set_an_alarm(*error: Any) -> None:
        report(*error)
        if not (hasattr(sys, "ps1") or sys.flags.inspect):  # a prompt outlives an error
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(EXIT_SECONDS)

    sys.excepthook = report_and_set_an_alarm
