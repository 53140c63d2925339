"""Checks that an experts module computes what ours does, by running both on a few tokens."""

import copy

import torch
from torch import nn

from ..layers import QuantizedExperts, RoutedExperts, convert, expert_weight_names
from ..sharding import is_sharded, whole_shape

PROBE_WIDTH = 8


def probe_experts(module: nn.Module, kind: type[QuantizedExperts], transposed: bool) -> str | None:
    """Why `module` cannot become a `kind`, if it cannot."""
    down = module.get_parameter("down_proj")
    if is_sharded(down):
        module = _on_meta(module)
        down = module.get_parameter("down_proj")
    if not down.is_meta:
        return _disagreement(module, kind, transposed)
    # A narrow copy is cheap, but a forward may rely on the real width.
    narrow, whole = PROBE_WIDTH, down.shape[1 if transposed else 2]
    return _disagreement(_probe_copy(module, transposed, narrow), kind, transposed) and _disagreement(
        _probe_copy(module, transposed, whole), kind, transposed
    )


def _on_meta(module: nn.Module) -> nn.Module:
    """A copy whose parameters have their whole shapes, and no values."""
    blanks = {
        id(parameter): nn.Parameter(torch.empty(whole_shape(parameter), dtype=parameter.dtype, device="meta"))
        for parameter in module.parameters()
    }
    return copy.deepcopy(module, blanks)


def _probe_copy(module: nn.Module, transposed: bool, width: int) -> nn.Module:
    """A copy of experts on the meta device that can run: all alike, and `width` wide inside."""
    probe, generator = copy.deepcopy(module), torch.Generator().manual_seed(0)
    up, down = expert_weight_names(module)
    inner_axes = {up: 2 if transposed else 1, f"{up}_bias": -1, down: 1 if transposed else 2}
    whole = module.get_parameter(down).shape[inner_axes[down]]
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        shape = list(tensor.shape)
        if name in inner_axes:
            shape[inner_axes[name]] = shape[inner_axes[name]] * width // whole
        values = torch.randn(shape[1:], generator=generator).mul_(0.1).to(tensor.dtype).expand(shape)
        path, _, attribute = name.rpartition(".")
        setattr(probe.get_submodule(path), attribute, nn.Parameter(values, requires_grad=False))
    return probe


def _disagreement(module: nn.Module, kind: type[QuantizedExperts], transposed: bool) -> str | None:
    """Compares the module's own forward with ours on a few tokens."""
    down = module.get_parameter("down_proj")
    experts, hidden = down.shape[0], down.shape[2 if transposed else 1]
    generator = torch.Generator().manual_seed(0)
    arguments = [torch.randn(experts, hidden, generator=generator).to(down)]
    if kind is RoutedExperts:
        ids = torch.rand(experts, experts, generator=generator).argsort()[:, :2].to(down.device)
        arguments += [ids, torch.rand(ids.shape, generator=generator).to(down)]
    try:
        with torch.no_grad():
            expected = module.forward(*arguments).float()
            error = convert(copy.copy(module), kind, transposed).forward(*arguments) - expected
    except Exception as failure:  # whatever it is, we cannot replace this module
        return f"its forward is of an unknown kind ({type(failure).__name__})"
    # A NaN passes here, and is reported with the weight's name.
    return "its forward is not a gated MLP" if error.norm() > 0.05 * expected.norm() else None
