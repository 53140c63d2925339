"""How long all the ops take to build from nothing, and to load from the cache in a new process.

python benchmarks/build_time.py
"""

import os
import subprocess
import sys
import tempfile

LOAD_ALL = """
import time, torch
from narrowcast.op_builder.all_ops import ALL_OPS
from narrowcast.ops.runtime import load_together
torch.cuda.is_available() and torch.cuda.init()
start = time.perf_counter()
load_together(builder for builder in ALL_OPS if builder().is_compatible(verbose=True))
print(time.perf_counter() - start)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        for name in ("cold build", "warm load"):
            seconds = subprocess.check_output(
                [sys.executable, "-c", LOAD_ALL], env=os.environ | {"NARROWCAST_CACHE_DIR": cache}
            )
            print(f"{name}: {float(seconds):.2f} s on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
