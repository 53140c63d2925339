"""What can be told of a parameter that ZeRO-3 has sharded."""

import torch

DTYPE_ANCHOR = "narrowcast_dtype"  # a parameter that is there only to tell ZeRO-3 the model's dtype


def is_sharded(*parameters: torch.Tensor) -> bool:
    """Whether ZeRO-3 has sharded any of the tensors."""
    return any(hasattr(parameter, "ds_id") for parameter in parameters)


def whole_shape(parameter: torch.Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))
