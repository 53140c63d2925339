"""A builder for each op, made from `csrc/`, where an op is a folder with a `bindings.cpp`.

That file's module names the op and its builder: `fp8_gemm` has `Fp8GemmBuilder`. An op whose path has `sm90`
needs Hopper.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from .builder import CSRC, CUDAOpBuilder


def _builder(bindings: Path) -> type[CUDAOpBuilder]:
    (name,) = re.findall(r"PYBIND11_MODULE\((\w+),", bindings.read_text())
    folder = bindings.parent.relative_to(CSRC).as_posix()
    words = (word.upper() if word == "kv" else word.capitalize() for word in name.split("_"))
    attributes = {"NAME": name, "FOLDER": folder, "HOPPER_ONLY": "sm90" in folder}
    return type(f"{''.join(words)}Builder", (CUDAOpBuilder,), attributes)


ALL_OPS = tuple(map(_builder, sorted(CSRC.rglob("bindings.cpp"))))
globals().update({builder.__name__: builder for builder in ALL_OPS})

if TYPE_CHECKING:

    def __getattr__(name: str) -> type[CUDAOpBuilder]: ...
