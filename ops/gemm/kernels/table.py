"""The table of GEMM kernels, fastest first, and the choice among them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from types import MappingProxyType

import torch

from ....op_builder.all_ops import Fp8GemmBuilder, WideningGemmBuilder, WideningWgmmaBuilder
from ....op_builder.builder import CUDAOpBuilder
from ...quant import QuantizedTensor, check_quantized
from ...runtime import FLOAT_DTYPES, check_dtype, suggestion
from . import dequantize_matmul, fp8_sm90, weight_only_sm80, weight_only_sm90
from .problem import ACTIVATIONS, MAX_ROWS, Method, Operands, Problem


@dataclass(frozen=True)
class Kernel:
    unsupported_reason: Callable[[Problem], str | None]  # why it cannot run a problem
    run: Callable[[Operands], torch.Tensor]
    builders: tuple[type[CUDAOpBuilder], ...] = ()  # beyond the quantizer and the routing
    needs_fp8_activations: bool = False
    max_m: Callable[[Problem], int | None] | None = None  # beyond which the next kernel is faster
    # With an epilogue, it adds each expert's bias, and gates n in multiples of this.
    epilogue_multiple: int | None = None


KERNELS = {
    "widening_mma": Kernel(
        weight_only_sm80.unsupported_reason,
        weight_only_sm80.run,
        (WideningGemmBuilder,),
        max_m=weight_only_sm80.max_m,
        epilogue_multiple=16,
    ),
    "widening_wgmma": Kernel(
        weight_only_sm90.unsupported_reason,
        weight_only_sm90.run,
        (WideningWgmmaBuilder,),
        max_m=weight_only_sm90.max_m,
        epilogue_multiple=16,
    ),
    "fp8_wgmma": Kernel(
        fp8_sm90.fast_unsupported_reason,
        fp8_sm90.run,
        (Fp8GemmBuilder,),
        needs_fp8_activations=True,
        epilogue_multiple=16,
    ),
    "fp8_promoting": Kernel(
        fp8_sm90.promoting_unsupported_reason,
        partial(fp8_sm90.run, promotes=True),
        (Fp8GemmBuilder,),
        needs_fp8_activations=True,
        epilogue_multiple=128,
    ),
    "dequantize_matmul": Kernel(dequantize_matmul.unsupported_reason, dequantize_matmul.run_matmul),
    "reference": Kernel(lambda problem: None, dequantize_matmul.run_loop),
}


@dataclass(frozen=True)
class KernelChoice:
    name: str
    activations: str  # what "auto" came to: "fp8" or "unquantized"
    passed_over: Mapping[str, str]  # why each other kernel was not chosen, in the table's order
    most_rows: int | None = None  # for which this choice holds, if more rows change it


def select_kernel(
    q: QuantizedTensor,
    dtype: torch.dtype = torch.bfloat16,
    *,
    rows: int = MAX_ROWS,
    activations: str = "auto",
    kernel: str = "auto",
    fast_accum: bool = True,
) -> KernelChoice:
    """The kernel that multiplies `rows` rows of `dtype` by the weight `q`, and why no other does."""
    check_quantized("q", q)
    return choose_for(q, dtype, rows, Method(activations, kernel, fast_accum))


def choose_for(weight: QuantizedTensor, dtype: torch.dtype, rows: int, method: Method) -> KernelChoice:
    return choose(Problem.of(weight, dtype, method), rows, method.kernel)


def check_kernel_name(name: str) -> None:
    if name != "auto" and name not in KERNELS:
        raise ValueError(f"there is no kernel {name!r}; {suggestion(name, ['auto', *KERNELS])}")


@lru_cache(maxsize=4096)
def choose(problem: Problem, rows: int, requested: str) -> KernelChoice:
    check_dtype("the input", problem.dtype, FLOAT_DTYPES)
    check_kernel_name(requested)
    if problem.activations not in ACTIVATIONS:
        raise ValueError(
            f"activations cannot be {problem.activations!r}; {suggestion(problem.activations, ACTIVATIONS)}"
        )
    if len(problem.shape) not in (2, 3):
        raise ValueError(f"a weight is [out, in] or [experts, out, in], not {list(problem.shape)}")

    passed_over: dict[str, str] = {}
    chosen = most_rows = None
    for name, kernel in KERNELS.items():
        if unsupported_reason := kernel.unsupported_reason(problem):
            passed_over[name] = unsupported_reason
        elif requested not in ("auto", name):
            passed_over[name] = f"{requested} was asked for"
        elif chosen:
            passed_over[name] = f"ranks below {chosen}"
        else:
            limit = kernel.max_m(problem) if kernel.max_m and requested == "auto" else None
            if limit is None or rows <= limit:
                chosen, most_rows = name, limit
            else:
                passed_over[name] = (
                    f"is slower beyond {limit} rows" if limit else "is slower for a weight this large"
                )
    if chosen is None:
        raise ValueError(
            f'the kernel {requested} {passed_over[requested]}; set kernel to "auto" to run another'
        )
    fp8 = KERNELS[chosen].needs_fp8_activations or problem.activations == "fp8"
    return KernelChoice(chosen, "fp8" if fp8 else "unquantized", MappingProxyType(passed_over), most_rows)
