"""Matmuls by every kind of weight, dense or grouped."""

from . import fp8_train, packed
from .activations import POLYNOMIALS, Activation, GatedActivation, activate, parse_activation
from .api import grouped_gemm, linear
from .dense import dense_grouped_gemm, low_rank_matmul
from .fp8_train import multiply, unsupported_device, unsupported_shape
from .kernels import (
    KERNELS,
    MAX_ROWS,
    KernelChoice,
    Method,
    Operands,
    Problem,
    check_kernel_name,
    choose,
    choose_for,
    select_kernel,
    sizes_of,
    weight_only_sm80,
)
from .weight import AnyWeight, LowRank, Projection, TrainedWeight
