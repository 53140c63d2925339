from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from narrowcast.generation import compiler
from narrowcast.generation.paged import sampler
from narrowcast.generation.paged.pool import kv
from narrowcast.generation.paged.runner import Runner
from narrowcast.module_inject.layers import GroupedLinear


@pytest.fixture
def preparations(monkeypatch):
    """The rows of the runner at each capture."""
    seen, prepare = [], Runner.prepare

    def counting(self, *args):
        seen.append(self.capacity.rows)
        prepare(self, *args)

    monkeypatch.setattr(Runner, "prepare", counting)
    return seen


@pytest.fixture
def compiling(monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(compiler, "is_enabled_on", lambda device: True)


@pytest.fixture
def traces(compiling, monkeypatch):
    """The graphs that Inductor would get. They run as they are."""
    seen = []
    monkeypatch.setattr(compiler, "_lower", lambda graph, inputs: seen.append(graph) or graph)
    return seen


class Tape(TorchDispatchMode):
    """A CUDA graph for the CPU: it replays operators on the same tensors, with the same Python numbers."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output} & set(operator.tags), operator
        assert operator.overloadpacket not in (torch.ops.aten.nonzero, torch.ops.aten.lift_fresh), operator
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self, wanted):
        fresh = {}
        for operator, args, kwargs, result in self.calls:
            args, kwargs = tree_map_only(torch.Tensor, lambda t: fresh.get(id(t), t), (args, kwargs))
            fresh.update(
                zip(map(id, tree_leaves(result)), tree_leaves(operator(*args, **kwargs)), strict=True)
            )
        return fresh[id(wanted)]


@pytest.fixture
def replaying(monkeypatch):
    """Tapes each decode step. A kernel's reference that reads the host is one call."""
    prepare = Runner.prepare

    def opaque(kernel, *args):
        tape = _get_current_dispatch_mode()
        with _disable_current_modes():
            result = kernel(*args)
        if tape:
            tape.calls.append((kernel, args, {}, result))
        return result

    def taped(self, *args):
        prepare(self, *args)
        for rows, step in self._steps.items():
            with Tape() as tape:
                logits = step()
            self._steps[rows] = partial(tape.replay, logits)

    monkeypatch.setattr(kv, "paged_attention", partial(opaque, kv.paged_attention))
    monkeypatch.setattr(sampler, "sample", partial(opaque, sampler.sample))
    grouped = GroupedLinear.forward
    monkeypatch.setattr(GroupedLinear, "forward", lambda *args: opaque(grouped, *args))
    monkeypatch.setattr(Runner, "prepare", taped)
