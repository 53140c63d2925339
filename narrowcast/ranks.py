"""What the launcher says of the ranks."""

import importlib.util
import os

import torch

RANK_VARIABLES = ("RANK", "OMPI_COMM_WORLD_RANK")


def check_launched() -> None:
    """Without a launcher, DeepSpeed looks for MPI, and its error names only a missing mpi4py."""
    has_rank = torch.distributed.is_initialized() or any(name in os.environ for name in RANK_VARIABLES)
    if not has_rank and importlib.util.find_spec("mpi4py") is None:
        raise RuntimeError(
            "DeepSpeed's engines and ZeRO-3 need a launcher, even for one process; start the script with "
            "`deepspeed script.py` or torchrun. After narrowcast.inject, the model itself runs without one"
        )


def count_ranks() -> tuple[int, int]:
    """In all, and on this host, as the deepspeed launcher or torchrun gives them."""
    started = torch.distributed.is_initialized()
    in_all = torch.distributed.get_world_size() if started else int(os.environ.get("WORLD_SIZE", 1))
    return in_all, int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)
