"""A layer's two graphs, and the autograd function that replays them."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch

from ..transformers.fingerprint import Fingerprint
from .layer_call import LayerCall
from .pool import GraphPool, Tensors
from .support import probe


class LayerGraphs:
    """One runs the forward pass. The other runs it again, and then the backward pass."""

    def __init__(self, call: LayerCall, inputs: Tensors, pool: GraphPool, is_reentrant: bool) -> None:
        def forward(tensors: Tensors) -> Tensors:
            # As under PyTorch's checkpoint, since whether gradients are enabled decides which kernels run.
            return call.run(call.operands(tensors), grad_enabled=not is_reentrant)[1]

        def backward(tensors: Tensors) -> Tensors:
            return call.gradients(tensors[: len(inputs)], tensors[len(inputs) :], self.wanted)

        self.generator, self.fingerprint = pool.generator, Fingerprint(call.layer)
        with pool.capturing(), _drawing_from(self.generator, self.generator.get_state()):
            self.outputs, outputs, self.wanted = probe(call, inputs)
            if Fingerprint(call.layer) != self.fingerprint:
                raise NotImplementedError("it sets attributes as it runs")
            self.is_differentiable = [output.requires_grad for output in outputs]
            examples = [*inputs, *(output.detach() for output in outputs if output.requires_grad)]
            del outputs  # and with them the layer's activations
            pool.rehearse(lambda: backward(examples))
            if is_reentrant:
                pool.rehearse(lambda: forward(inputs))
            self.backward, self.forward = pool.capture(backward, examples), pool.capture(forward, inputs)

    def run(self, call: LayerCall, inputs: Tensors) -> Any:
        sources = compress((*inputs, *call.parameters), self.wanted)
        return self.outputs.join(_Replay.apply(self, call, inputs, *sources))


class _Replay(torch.autograd.Function):
    """The parameters are among its arguments, so their gradients reach hooks, DDP and ZeRO as usual."""

    @staticmethod
    def forward(ctx: Any, graphs: LayerGraphs, call: LayerCall, inputs: Tensors, *_: Any) -> Tensors:
        ctx.graphs, ctx.call = weakref.ref(graphs), call  # the graphs may be dropped before the backward pass
        ctx.wanted, ctx.is_differentiable = graphs.wanted, graphs.is_differentiable
        ctx.random = graphs.generator, graphs.generator.get_state()
        ctx.save_for_backward(*inputs)
        outputs = graphs.forward(inputs)
        ctx.mark_non_differentiable(*compress(outputs, (not each for each in ctx.is_differentiable)))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        graphs, inputs, create_graph = ctx.graphs(), ctx.saved_tensors, torch.is_grad_enabled()
        output_gradients = list(compress(given, ctx.is_differentiable))
        with _drawing_from(*ctx.random):  # so that dropout drops the same values again
            if graphs and not create_graph and Fingerprint(ctx.call.layer) == graphs.fingerprint:
                gradients = graphs.backward([*inputs, *output_gradients])
            else:
                gradients = ctx.call.gradients(inputs, output_gradients, ctx.wanted, create_graph)
        return None, None, None, *gradients


@contextmanager
def _drawing_from(generator: torch.Generator, state: torch.Tensor) -> Iterator[None]:
    before = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)
