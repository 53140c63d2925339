"""Compiles, links and loads every op, once for each version of its code."""

from concurrent.futures import ThreadPoolExecutor

from narrowcast.op_builder.all_ops import ALL_OPS, QuantizerBuilder
from narrowcast.op_builder.builder import CUDAOpBuilder

ARCHITECTURES = (80, 89, 90, 100, 120)


class Unoptimized(CUDAOpBuilder):
    """Nothing built here is run, and the optimizer takes most of a GEMM's build."""

    def nvcc_args(self) -> list[str]:
        return [*super().nvcc_args(), "--Ofast-compile=max"]

    def cxx_args(self) -> list[str]:
        return [*super().cxx_args(), "-O0"]


def architectures(op: type[CUDAOpBuilder]) -> list[int]:
    """The oldest that the op supports, and the newest if its code branches on that."""
    targets = op(ARCHITECTURES)._targets()
    branching = {path.name for path in op(targets)._files() if b"__CUDA_ARCH__" in path.read_bytes()}
    if op is not QuantizerBuilder:  # which uses every branch of that header
        branching.discard("formats.cuh")
    return sorted({targets[0], targets[-1 if branching else 0]})


def build(op: type[CUDAOpBuilder]) -> str:
    chosen = architectures(op)
    type(op.__name__, (Unoptimized, op), {})(chosen).load()
    return f"{op.NAME}: {', '.join(f'sm_{sm}' for sm in chosen)}"


with ThreadPoolExecutor(2) as pool:  # so that no core waits for an op's last file
    print(*pool.map(build, ALL_OPS), sep="\n")
