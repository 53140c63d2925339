"""Compiles, links and loads every op, once for each version of its code.

Nothing built here is run. Without the optimizer, most of a compiler's time goes into the headers.
"""

import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from narrowcast.op_builder.all_ops import ALL_OPS, QuantizerBuilder
from narrowcast.op_builder.builder import CUDAOpBuilder, format_types

ARCHITECTURES = (80, 89, 90, 100, 120)
INSTANTIATION = re.compile(r"^template [^;{]*NC_FORMAT[^;{]*;", re.MULTILINE)


class Quick(CUDAOpBuilder):
    def nvcc_args(self) -> list[str]:
        return [*(flag for flag in super().nvcc_args() if flag != "-O3"), "--Ofast-compile=max"]

    def cxx_args(self) -> list[str]:
        return [*super().cxx_args(), "-O0", "--param=ggc-min-heapsize=1000000"]  # in kB

    def sources(self) -> list[str]:
        return [str(for_all_formats(Path(source), Path(copies, self.NAME))) for source in super().sources()]


def for_all_formats(source: Path, folder: Path) -> Path:
    """A source that would be compiled for each format in turn, as a copy that instantiates them all."""
    formats = format_types().values()
    text, count = INSTANTIATION.subn(
        lambda line: " ".join(line[0].replace("NC_FORMAT", each) for each in formats), source.read_text()
    )
    if not count:
        return source
    folder.mkdir(exist_ok=True)
    (folder / source.name).write_text(f'#line 1 "{source}"\n{text}')
    return folder / source.name


def architectures(op: type[CUDAOpBuilder]) -> list[int]:
    """The oldest that the op supports, the newest if its code branches, and any that a branch singles out."""
    targets = op(ARCHITECTURES)._targets()
    # The quantizer uses every branch of that header.
    files = [path for path in op(targets)._files() if op is QuantizerBuilder or path.name != "formats.cuh"]
    code = "".join(path.read_text() for path in files)
    singled_out = [sm for sm in targets if f"__CUDA_ARCH__ == {sm}0" in code]
    return sorted({targets[0], targets[-1 if "__CUDA_ARCH__" in code else 0], *singled_out})


def build(op: type[CUDAOpBuilder]) -> str:
    chosen = architectures(op)
    type(op.__name__, (Quick, op), {})(chosen).load()
    return f"{op.NAME}: {', '.join(f'sm_{sm}' for sm in chosen)}"


# Two at a time, so that no core waits for an op's last file.
with tempfile.TemporaryDirectory() as copies, ThreadPoolExecutor(2) as pool:
    print(*pool.map(build, ALL_OPS), sep="\n")
