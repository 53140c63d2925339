"""Builds and loads every op, once for each version of its code."""

from concurrent.futures import ThreadPoolExecutor

from narrowcast.op_builder.all_ops import ALL_OPS
from narrowcast.op_builder.builder import CUDAOpBuilder

ARCHITECTURES = (80, 89, 90, 100, 120)


def build(op: type[CUDAOpBuilder]) -> str:
    """For the oldest architecture that the op supports, and the newest if its code branches on that."""
    targets = op(ARCHITECTURES)._targets()
    branches = any(b"__CUDA_ARCH__" in path.read_bytes() for path in op(targets)._files())
    chosen = sorted({targets[0], targets[-1 if branches else 0]})
    op(chosen).load()
    return f"{op.NAME}: {', '.join(f'sm_{sm}' for sm in chosen)}"


with ThreadPoolExecutor(2) as pool:
    print(*pool.map(build, ALL_OPS), sep="\n")
