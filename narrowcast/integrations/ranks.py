"""What the launcher says of the ranks, and whether all of them take part in a call."""

import importlib.util
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK")
# How long a rank waits for the rest. Rank 0 is often late, since scripts give it work of its own.
RANK_0_TIMEOUT, OTHERS_TIMEOUT = timedelta(seconds=45), timedelta(minutes=10)


def check_launched() -> None:
    """Refuses a process that no launcher has started.

    Without a launcher, DeepSpeed looks for MPI, and its error names only a missing mpi4py.
    """
    has_rank = torch.distributed.is_initialized() or any(name in os.environ for name in RANK_VARIABLES)
    if not has_rank and importlib.util.find_spec("mpi4py") is None:
        raise RuntimeError(
            "DeepSpeed's engines and ZeRO-3 need a launcher, even for one process; start the script with "
            "`deepspeed script.py` or torchrun. After narrowcast.inject, the model itself runs without one"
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
