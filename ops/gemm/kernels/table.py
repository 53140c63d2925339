"""The table of GEMM kernels, fastest first, and the choice among them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import torch

from ....op_builder import all_ops
from ... import runtime
from ...quant import BLOCK, ceil_div
from ...runtime import FLOAT_DTYPES, check_dtype, suggestion
from ..activations import GatedActivation
from ..groups import group_ends
from ..inputs import InputLayout
from ..plan import GemmPlan, Kernel, Operands, Problem, ScaleRow
from . import (
    convert_matmul,
    dequantize_matmul,
    fp8_sm90,
    heuristics,
    mixed_input,
    weight_only_sm80,
    weight_only_sm90,
)
from .launcher import gemm_sizes

ACTIVATIONS = ("auto", "fp8", "unquantized")

KERNELS = {
    "widening_mma": Kernel(
        weight_only_sm80.unsupported_reason,
        weight_only_sm80.run,
        all_ops.WideningGemmBuilder,
        heuristics.mma_tiling,
        max_m=weight_only_sm80.max_m,
        epilogue_multiple=16,
    ),
    "widening_wgmma": Kernel(
        weight_only_sm90.unsupported_reason,
        weight_only_sm90.run,
        all_ops.WideningWgmmaBuilder,
        heuristics.wgmma_tiling,
        max_m=weight_only_sm90.max_m,
        epilogue_multiple=16,
    ),
    "fp8_wgmma": Kernel(
        fp8_sm90.fast_unsupported_reason,
        fp8_sm90.run_fast,
        all_ops.Fp8GemmBuilder,
        heuristics.fp8_tiling,
        needs_fp8_activations=True,
        epilogue_multiple=16,
    ),
    "fp8_promoting": Kernel(
        fp8_sm90.promoting_unsupported_reason,
        fp8_sm90.run_promoting,
        all_ops.Fp8GemmBuilder,
        heuristics.promoting_tiling,
        needs_fp8_activations=True,
        epilogue_multiple=128,
    ),
    "mixed_input": Kernel(
        mixed_input.unsupported_reason,
        mixed_input.run,
        all_ops.MixedInputGemmBuilder,
        heuristics.mixed_input_tiling,
        max_m=mixed_input.max_m,
        needs_fp8_activations=True,
        epilogue_multiple=16,
    ),
    "convert_matmul": Kernel(
        mixed_input.unsupported_by_conversion,
        convert_matmul.run,
        all_ops.MixedInputGemmBuilder,
        convert_matmul.chunking,
        needs_fp8_activations=True,
        epilogue_multiple=16,
    ),
    "dequantize_matmul": Kernel(dequantize_matmul.unsupported_reason, dequantize_matmul.run),
    "reference": Kernel(lambda problem: None, dequantize_matmul.run_reference),
}


@dataclass(frozen=True)
class KernelChoice:
    name: str
    activations: str  # what "auto" came to: "fp8" or "unquantized"
    passed_over: Mapping[str, str]  # why each other kernel was not chosen, in the table's order
    most_rows: int | None = None  # for which this choice holds, if more rows change it


def check_kernel_name(name: str) -> None:
    if name != "auto" and name not in KERNELS:
        raise ValueError(f"there is no kernel {name!r}; {suggestion(name, ['auto', *KERNELS])}")


@lru_cache(maxsize=4096)
def choose(problem: Problem, m: int, requested: str) -> KernelChoice:
    """The first kernel of the table that can run `problem` and is not slower at this M than the next."""
    check_dtype("the input", problem.dtype, FLOAT_DTYPES)
    check_kernel_name(requested)
    if problem.activations not in ACTIVATIONS:
        raise ValueError(
            f"activations cannot be {problem.activations!r}; {suggestion(problem.activations, ACTIVATIONS)}"
        )
    if len(problem.shape) not in (2, 3):
        raise ValueError(f"a weight is [out, in] or [experts, out, in], not {list(problem.shape)}")

    # The CPU switches where Hopper does, so that a model's quality can be judged without a GPU.
    can_switch = problem.device.type == "cpu" or runtime.is_hopper(problem.device)
    is_auto = problem.activations == requested == "auto"
    fp8_limit = weight_only_sm90.max_unquantized_m(problem) if is_auto and can_switch else None
    fp8 = problem.activations == "fp8" or (fp8_limit is not None and m > fp8_limit)

    passed_over: dict[str, str] = {}
    chosen = most_rows = None
    for name, kernel in KERNELS.items():
        if kernel.builder and kernel.builder.HOPPER_ONLY and not runtime.is_hopper(problem.device):
            passed_over[name] = "needs a Hopper GPU"
        elif reason := kernel.unsupported_reason(problem):
            passed_over[name] = reason
        elif requested not in ("auto", name):
            passed_over[name] = f"{requested} was asked for"
        elif chosen:
            passed_over[name] = f"ranks below {chosen}"
        elif is_auto and kernel.needs_fp8_activations and not fp8:
            passed_over[name] = (
                f"is slower up to {fp8_limit} rows" if fp8_limit else "is slower for so small a weight"
            )
        else:
            limit = kernel.max_m(problem) if kernel.max_m and requested == "auto" else None
            if limit is None or m <= limit:
                chosen, most_rows = name, limit
            else:
                where = f"beyond {limit} rows" if limit else "for a weight this large"
                passed_over[name] = f"is slower {where}"
    if chosen is None:
        raise ValueError(
            f'the kernel {requested} {passed_over[requested]}; set kernel to "auto" to run another'
        )
    fp8 = fp8 or KERNELS[chosen].needs_fp8_activations
    if most_rows is None and not fp8:
        most_rows = fp8_limit
    return KernelChoice(chosen, "fp8" if fp8 else "unquantized", MappingProxyType(passed_over), most_rows)


@lru_cache(maxsize=4096)
def plan_gemm(
    fields: tuple[Any, ...],
    m: int,
    requested: str,
    scales: ScaleRow,
    scales_per_token: int,
    activation: GatedActivation | None,
    top_k: int,
) -> GemmPlan:
    """The cached plan of a GEMM. `fields` are a Problem's, since making one takes as long as this look-up.

    `scales_per_token` is zero unless `x` is already quantized. With a `top_k`, each row is a slot.
    """
    problem = Problem(*fields)
    choice, (n, k) = choose(problem, m, requested), problem.shape[-2:]
    if m == 0 or not all(problem.shape):
        return GemmPlan(Kernel(lambda problem: None, _run_empty), None, activation, False)
    kernel, layout = KERNELS[choice.name], _input_layout(problem, choice)
    if layout and not scales_per_token:
        scales_per_token = 1 if layout.group_size == "row" else ceil_div(k, BLOCK[1])
    fuses = bool(activation and kernel.epilogue_multiple and n % kernel.epilogue_multiple == 0)
    if kernel.tiling is None:
        return GemmPlan(kernel, layout, activation, fuses)
    shape = (m, n, k) if top_k else problem.shape  # a slot is a group
    tiling = kernel.tiling(problem._replace(shape=shape, gated=fuses), m)
    sizes = gemm_sizes(problem, m, scales, scales_per_token, activation if fuses else None, top_k)
    return GemmPlan(kernel, layout, activation, fuses, tiling, sizes)


def _input_layout(problem: Problem, choice: KernelChoice) -> InputLayout | None:
    if choice.activations != "fp8":
        return None
    if (problem.format, problem.group_size) == ("fp8_e4m3", BLOCK):
        return InputLayout(BLOCK[1])
    # The reference rounds as the mixed-input kernel does, wherever that one could run.
    is_mixed_input = choice.name != "dequantize_matmul" and not mixed_input.unsupported_by_conversion(problem)
    return InputLayout("row", interleaved=is_mixed_input)


def _run_empty(plan: GemmPlan, operands: Operands) -> torch.Tensor:
    x, weight, group_sizes, bias, _ = operands
    if group_sizes is not None:
        group_ends(group_sizes, x.shape[0])  # still reports bad sizes
    zeros = torch.zeros(x.shape[0], weight.shape[-2], dtype=x.dtype, device=x.device)
    return zeros if bias is None else zeros + bias
