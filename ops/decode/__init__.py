"""The ops of a fused decoder layer. They have no gradients, and fp32 values take their references."""

from .batch_experts import batch_experts, takes_experts
from .batch_gemm import batch_linear, takes_batch
from .delta_rule import DeltaGates, conv_update, delta_rule
from .gemv import MAX_TOP_K, experts, linear
from .norm import Norm, has_kernel, rms_norm
from .operands import Adapter, Matrix, unsupported_reason
from .residual import Residual
from .rope import Rope, Rotary, heads_fields, rotary_fields
from .tiling import fits
from .top_k import Router, top_k
