"""Matmuls by every kind of weight: packed, trained in FP8, dense, or any of these with LoRA."""

from . import fp8_train
from .activations import POLYNOMIALS, Activation, GatedActivation, activate, parse_activation
from .api import grouped_gemm, linear, select_kernel
from .dense import DenseWeight
from .fp8_train import TrainedWeight, unsupported_device, unsupported_shape
from .inputs import Input
from .kernels import KERNELS, KernelChoice, check_kernel_name, choose, scale_layout
from .lora import LoraWeight, LowRank
from .packed import PackedWeight
from .plan import MAX_ROWS, Problem
from .weight import Weight
