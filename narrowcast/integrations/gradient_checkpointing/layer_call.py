"""A call of a layer as a function of a flat list of tensors, and its gradients."""

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import GradientCheckpointingLayer

from ...module_inject.walk import all_modules
from .pool import Tensors


class Nest:
    """Nested tuples without their tensors."""

    def __init__(self, leaves: list[Any], spec: Any) -> None:
        self._spec = spec
        self.constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, torch.Tensor)}

    @classmethod
    def split(cls, value: Any) -> tuple["Nest", list[torch.Tensor]]:
        leaves, spec = tree_flatten(value, is_leaf=lambda inner: type(inner) is not tuple)
        return cls(leaves, spec), [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]

    def join(self, tensors: Tensors) -> Any:
        rest, known = iter(tensors), self.constants
        leaves = [known[i] if i in known else next(rest) for i in range(self._spec.num_leaves)]
        return tree_unflatten(leaves, self._spec)

    def signature(self) -> Hashable:
        return self._spec, repr(self.constants)  # 1 and 1.0 are equal, but promote differently


def layer_of(function: Any) -> Any:
    """The layer whose `__call__`, or in newer releases whose `forward`, transformers is checkpointing."""
    if type(function) is not partial or len(function.args) > 1:
        return None
    owner = function.args[0] if function.args else getattr(function.func, "__self__", None)
    return owner if isinstance(owner, GradientCheckpointingLayer) else None


class LayerCall:
    """Its operands are its inputs, then the layer's trained parameters. It does not hold the inputs."""

    def __init__(self, function: partial[Any], arguments: Nest, inputs: Tensors) -> None:
        self._forward, self._names = partial(function.func, *function.args), tuple(function.keywords)
        self.layer, self.arguments = layer_of(function), arguments
        self.modules = all_modules(self.layer)
        self._slots = [
            (module._parameters, name, parameter)
            for module in self.modules
            for name, parameter in module._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        self.parameters = list(dict.fromkeys(parameter for *_, parameter in self._slots))
        self.device = inputs[0].device
        self._layouts = tuple((t.shape, t.stride(), t.dtype, t.requires_grad) for t in inputs)
        self._autocast = (
            torch.get_autocast_dtype(self.device.type),
            torch.is_autocast_enabled(self.device.type),
        )

    def signature(self) -> Hashable:
        """What a graph holds fixed, besides the layer's fingerprint."""
        trained = tuple(map(id, self.parameters))
        settings = self._autocast, _kernel_settings()
        return self._names, self.arguments.signature(), self._layouts, trained, settings

    def operands(self, inputs: Tensors, keeps_history: bool = False) -> list[torch.Tensor]:
        """Aliases, since autograd would run the originals' hooks, and wait for their stream."""
        needs = [layout[-1] for layout in self._layouts] + [True] * len(self.parameters)
        return [
            tensor.view_as(tensor) if keeps_history else tensor.detach().requires_grad_(need)
            for tensor, need in zip((*inputs, *self.parameters), needs, strict=True)
        ]

    def run(self, operands: Tensors, grad_enabled: bool = True) -> tuple[Nest, list[torch.Tensor]]:
        count = len(self._layouts)
        args, values = self.arguments.join(operands[:count])
        aliases = dict(zip(self.parameters, operands[count:], strict=True))
        with ExitStack() as stack, torch.set_grad_enabled(grad_enabled):
            for parameters, name, parameter in self._slots:
                stack.enter_context(patch.dict(parameters, {name: aliases[parameter]}))
            # A graph would go on reading a cached cast after the optimizer's step.
            stack.enter_context(torch.autocast(self.device.type, *self._autocast, cache_enabled=False))
            return Nest.split(self._forward(*args, **dict(zip(self._names, values, strict=True))))

    def gradients(
        self, inputs: Tensors, output_gradients: Tensors, wanted: Sequence[bool], create_graph: bool = False
    ) -> Tensors:
        """Runs the layer again, and returns the gradients of the operands that are `wanted`."""
        with torch.enable_grad():
            operands = self.operands(inputs, keeps_history=create_graph)
        outputs = [output for output in self.run(operands)[1] if output.requires_grad]
        sources = list(compress(operands, wanted))
        # In this thread, which is the one whose capture and whose waits are watched.
        with (
            torch.autocast(self.device.type, enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            return torch.autograd.grad(outputs, sources, output_gradients, create_graph=create_graph)


def _kernel_settings() -> Hashable:
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    return attention, cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()
