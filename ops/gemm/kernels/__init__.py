"""The GEMM kernels: a module for each, and the table that chooses among them."""

from . import fp8_sm90, weight_only_sm80
from .dequantize_matmul import grouped_mm, input_gradient, loop_mm, unsupported_by_grouped_mm
from .launcher import sizes_of
from .problem import MAX_ROWS, Method, Operands, Problem, activation_group_size, has_row_scales
from .table import KERNELS, KernelChoice, check_kernel_name, choose, choose_for, select_kernel
