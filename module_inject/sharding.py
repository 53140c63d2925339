"""What can be told of a parameter that ZeRO-3 has sharded."""

import torch


def is_sharded(*parameters: torch.Tensor) -> bool:
    """Whether any of them is."""
    return any(hasattr(parameter, "ds_id") for parameter in parameters)


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))
