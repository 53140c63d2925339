"""Tensor and expert parallelism on two or four ranks, in one group and in pairs.

parallel_on_each_rank.py [--then-fail] [CHECK ...] EMPTY_FOLDER
"""

import sys
import threading
import traceback
from pathlib import Path

import deepspeed
import expert_parallel_checks
import pytest
import tensor_parallel_checks
from split_models import DEVICE, DTYPE, RANK, RANKS, TOKENS, WIDE, injected, tensor_parallel

import narrowcast
from narrowcast.integrations.deepspeed import groups
from support import finish_rank, tiny_model


def fail_on_the_last_rank():
    """It has a thread that would keep it alive, while the others wait for it."""
    model = injected(tiny_model("qwen3_moe", DTYPE, **WIDE), tensor_parallel(RANKS))
    if RANK == RANKS - 1:
        groups.EXIT_SECONDS = 1
        threading.Thread(target=threading.Event().wait).start()
        raise ZeroDivisionError("on the last rank alone")
    model(TOKENS)


def main(*arguments):
    """A check that fails does not hide the later ones, as long as it fails on every rank."""
    *options, folder = arguments
    deepspeed.init_distributed()
    deepspeed.get_accelerator().set_device(DEVICE.index)
    names = vars(tensor_parallel_checks) | vars(expert_parallel_checks)
    checks = {name: check for name, check in names.items() if name.startswith("check_")}
    failed = []
    for name in [name for name in options if not name.startswith("--")] or checks:
        try:
            checks[name](Path(folder))
            narrowcast.ops.check_errors()
        except (Exception, pytest.fail.Exception):
            traceback.print_exc()
            failed.append(name)
        print(f"rank {RANK}: {name}", "failed" if name in failed else "passed", flush=True)
    assert not failed, failed
    finish_rank(Path(folder), RANK)
    if "--then-fail" in options:
        fail_on_the_last_rank()


if __name__ == "__main__":
    main(*sys.argv[1:])
