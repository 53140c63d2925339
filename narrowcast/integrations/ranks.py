"""What the launcher says of the ranks, if there is one, and whether all of them take part in a call."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK")
SIZE_VARIABLES = ("WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")  # by which a process is one of several
# How long a rank waits for the rest. Rank 0 is often late, since scripts give it work of its own.
RANK_0_TIMEOUT, OTHERS_TIMEOUT = timedelta(seconds=45), timedelta(minutes=10)


def start_alone_if_not_launched() -> None:
    """Makes a process that no launcher has started a group of one, where DeepSpeed would demand mpi4py."""
    if torch.distributed.is_initialized() or any(name in os.environ for name in RANK_VARIABLES):
        return
    for name in SIZE_VARIABLES:
        if (size := os.environ.get(name, "1")) != "1":
            if importlib.util.find_spec("mpi4py"):  # through which DeepSpeed finds the other ranks
                return
            raise RuntimeError(
                f"{name} is {size}, but this process has no RANK; start the script with "
                f"`deepspeed script.py` or torchrun, or install mpi4py. To run alone, unset {name}"
            )
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    os.environ.setdefault("LOCAL_RANK", str(accelerator.current_device()))  # DeepSpeed's choice of device
    os.unsetenv("LOCAL_RANK")  # for child processes, which would take it for a launcher's
    # A store in memory needs no port, which another notebook might hold.
    dist: Any = torch.distributed
    dist.init_process_group(
        accelerator.communication_backend_name(), store=dist.HashStore(), rank=0, world_size=1
    )


def count_ranks() -> tuple[int, int]:
    """The number of ranks in all and on this host, as the deepspeed launcher or torchrun gives them."""
    started = torch.distributed.is_initialized()
    in_all = torch.distributed.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))
    return in_all, int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)


def check_all_ranks_call(name: str) -> None:
    """Returns once every rank has come here, and raises if some do not, where a collective would hang.

    The ranks meet in the process group's store, since the absent ones may be inside another collective.
    """
    dist: Any = torch.distributed
    if not dist.is_initialized() or (ranks := dist.get_world_size()) == 1:
        return
    store = dist.PrefixStore(f"narrowcast/{name}", dist.group.WORLD.get_group_store())
    call = store.compare_set("call", "", "0").decode()  # shared, so ranks that missed a call stay in step
    if store.add(f"{call}/arrived", 1) < ranks:
        with suppress(dist.DistStoreError):
            store.wait([f"{call}/verdict"], OTHERS_TIMEOUT if dist.get_rank() else RANK_0_TIMEOUT)
    store.compare_set("call", call, str(int(call) + 1))
    arrived = int(store.compare_set(f"{call}/verdict", "", str(store.add(f"{call}/arrived", 0))))
    if arrived < ranks:
        raise RuntimeError(
            f"{name} needs all {ranks} ranks, but only {arrived} called it; call it on every rank, "
            "not under `if rank == 0`. If the others are only late, put a barrier before it"
        )


def from_each_rank(value: Any, group: Any = None) -> list[Any]:
    values = [None] * torch.distributed.get_world_size(group)
    torch.distributed.all_gather_object(values, value, group)
    return values


@contextmanager
def writing_together(what: str) -> Iterator[None]:
    """Waits until every rank has left it, and raises on all if one could not write."""
    written = False
    try:
        yield
        written = True
    finally:
        outcomes = from_each_rank(written)
    if not all(outcomes):
        raise OSError(f"rank {outcomes.index(False)} could not write the {what}; see its error")
