"""Starts each rank of a test's launch: `start_rank.py [--local_rank=N] SCRIPT ARGUMENTS` runs SCRIPT."""

import gc
import runpy
import sys
from pathlib import Path

gc.set_threshold(100_000)  # as in conftest.py
import deepspeed  # noqa: E402
import transformers.modeling_utils  # noqa: E402, F401

gc.freeze()

# On a CPU, DeepSpeed's first start spends minutes building an op that none of these runs calls.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

local_rank = [sys.argv.pop(1)] if sys.argv[1].startswith("--local_rank") else []
_, script, *arguments = sys.argv
sys.argv, sys.path[0] = [script, *local_rank, *arguments], str(Path(script).resolve().parent)
runpy.run_path(script, run_name="__main__")
