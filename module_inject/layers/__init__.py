"""The quantized layers, how they store their weights, and how a layer is converted."""

from .base import Adapters, QuantizedLayer, mix_in, quantized_layers
from .convert import DEQUANTIZED, STORED_UNQUANTIZED, convert, dequantize_model
from .experts import BatchedExperts, QuantizedExperts, RoutedExperts, expert_weight_names
from .fp8_weight_cache import trained_weight
from .host_experts import HostExperts
from .linear import GroupedLinear, LinearLike, QuantizedLinear
from .sparse_block import SparseBlock, make_sparse
from .storage import (
    CODES,
    LAYOUT,
    LAYOUT_VERSION,
    PERM,
    SCALES,
    Storage,
    check_tags,
    layout_of,
    packed_tensors,
    read_tag,
)
from .trained import TrainedLayer, TrainedLinear, is_injected, start_training, stop_training
from .unfused_experts import FlatExperts, IdentityExperts, UnfusedExperts, call_flat_experts
