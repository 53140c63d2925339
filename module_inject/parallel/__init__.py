"""Splits a model over ranks: tensor parallelism for inference, and expert parallelism for training."""

from .adapters import split_adapters
from .group import Group
from .layers import (
    ParallelLinear,
    QuantizedParallelLinear,
    TensorParallelExperts,
    expert_parallel_group,
    parallel_group,
    tensor_parallel_group,
)
from .shards import Cut, Style, cut_of, gather, mark_shards, shard_index, shard_keys, whole_weight_shape
from .splitter import split_layer
