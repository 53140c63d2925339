"""Copies from the host to a tensor whose address a graph may hold."""

import numpy as np
import torch


def upload(values: np.ndarray, target: torch.Tensor) -> None:
    """Copies a snapshot of `values`, without waiting for the work that is queued."""
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=target.is_cuda)
