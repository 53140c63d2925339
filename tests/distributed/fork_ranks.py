"""`fork_ranks.py N SCRIPT ARGUMENTS` runs SCRIPT on N CPU ranks, which share the time that imports take.

Like DeepSpeed's launcher, it ends the other ranks when one exits with an error.
"""

import gc
import os
import runpy
import signal
import socket
import sys

import peft  # noqa: F401
import torch
import torch._inductor.compile_fx  # DeepSpeed's optimizers import it
import transformers.trainer  # noqa: F401

import narrowcast.checkpoint
import narrowcast.generation  # noqa: F401
from support import tiny_model

_, ranks, *sys.argv = sys.argv
torch.set_num_threads(1)  # a pool of threads would not survive the fork
torch.compile(tiny_model().lm_head, backend="eager")(torch.ones(64).bfloat16())  # imports the compiler
gc.freeze()
with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))

children = set()
for rank in map(str, range(int(ranks))):
    if (pid := os.fork()) == 0:
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_SIZE=ranks)
        runpy.run_path(sys.argv[0], run_name="__main__")
        sys.exit()
    children.add(pid)
while children:
    pid, status = os.wait()
    children.discard(pid)
    if status:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
        sys.exit(1)
