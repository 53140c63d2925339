"""The GEMM kernels: a module for each, their tilings, and the table that chooses among them."""

from .fp8_sm90 import run_ragged
from .launcher import scale_layout
from .table import KERNELS, KernelChoice, check_kernel_name, choose, plan_gemm
from .transposed_sm90 import input_gradient
