"""Runs a model's own code without its weights, to see how much memory a pass takes."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..generation.decode_copy import decoder_layers
from ..integrations.gradient_checkpointing.checkpoint import MAX_VALUES
from ..integrations.gradient_checkpointing.loss import choose_loss
from ..module_inject.layers import BatchedExperts, FlatExperts, QuantizedExperts, SparseBlock, mix_in
from ..module_inject.parallel import Cut, Style
from ..module_inject.planning import Plan, Site, plan_split
from ..ops import runtime
from ..ops.gemm import LowRank
from .job import Lora
from .kernels import FusedAttention, PlannedWeight, run_experts
from .tracker import MemoryTracker

# These return whole activations.
GATHERING = (Style.COLWISE_GATHER_OUTPUT, Style.ROWWISE_SPLIT_INPUT, Style.GATHER_INPUT_AND_OUTPUT)


class DryRun:
    """One rank's copy of a plan's model, on the meta device, with proxies for the layers that will change."""

    def __init__(self, plan: Plan, lora: Lora | None = None) -> None:
        self.model: Any = copy.deepcopy(plan.model)
        for parameter in self.model.parameters():
            if parameter.is_floating_point():  # the engine casts them all
                parameter.data = parameter.data.to(plan.settings.dtype or parameter.dtype)
                parameter.requires_grad = lora is None
        self.adapters: list[nn.Parameter] = []
        self.adapters_elsewhere = 0  # values in those of other ranks' experts
        split = plan_split(plan)
        plan, cuts = (split.plan, split.cuts) if split else (plan, {})
        self._cuts = {module: cut for module, cut in cuts.items() if cut.style not in GATHERING}
        for original, module in zip(plan.model.modules(), self.model.modules(), strict=True):
            if cut := self._cuts.get(original):
                _cut(module, cut)
        self._plan, self._lora = plan, lora
        experts = defaultdict(list)
        for site in {(site.module, site.attribute): site for site in plan.sites.values()}.values():
            if issubclass(site.kind, QuantizedExperts):
                experts[site.name.rpartition(".")[0]].append(site)
            else:
                self._replace_linear(site)
        for path, sites in experts.items():
            self._replace_experts(path, sites)

    @property
    def trained(self) -> list[nn.Parameter]:
        return self.adapters or [p for p in self.model.parameters() if p.requires_grad]

    @torch.no_grad()
    def prefill(self, batch: int, length: int, use_cache: bool) -> tuple[int, int]:
        """The peak, and the bytes of the cache that is left."""
        inputs = self._inputs(batch, length)
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = 1
        with MemoryTracker() as tracker, FusedAttention():
            output = self.model.eval()(**inputs, use_cache=use_cache)
            return tracker.peak, tracker.live - output.logits.nbytes

    @torch.enable_grad()
    def train(self, batch: int, length: int, gradient_checkpointing: bool) -> tuple[int, int]:
        """The peak of a forward and a backward pass, and the bytes that CUDA graphs hold at all times.

        A gradient counts only until it is complete.
        """
        inputs, tracker = self._inputs(batch, length), MemoryTracker()
        is_packed = any(not step.trained for step in self._plan.steps)
        if gradient_checkpointing:
            contexts = {"context_fn": lambda: (nullcontext(), _recomputing(tracker))}
            self.model.gradient_checkpointing_enable({"use_reentrant": False} | contexts)
            if is_packed:
                choose_loss(self.model)
        for parameter in self.trained:
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
        with tracker:
            with FusedAttention():
                loss = self.model.train()(**inputs, labels=inputs["input_ids"], use_cache=False).loss
            if loss is None:
                raise ValueError("it computes no loss from labels")
            loss.backward()
        has_graphs = gradient_checkpointing and is_packed
        return tracker.peak, self._graph_pool(batch * length, tracker.rise) if has_graphs else 0

    def _graph_pool(self, tokens: int, layer_peak: int) -> int:
        """A layer's peak, its input, and the gradients that it takes and gives."""
        embedding, plan = self.model.get_input_embeddings().weight, self._plan
        values, layers = tokens * embedding.shape[-1], len(decoder_layers(self.model))
        is_split = plan.settings.stage == 3 or plan.settings.parallelism
        if plan.device.type != "cuda" or is_split or values > MAX_VALUES or not layers:
            return 0
        gradients = sum(adapter.nbytes for adapter in self.adapters) // layers
        return int(layer_peak + 2 * values * embedding.itemsize + gradients)

    def _inputs(self, batch: int, length: int) -> dict[str, Any]:
        tokens = torch.zeros(batch, length, dtype=torch.int64, device="cpu")
        inputs = {"input_ids": tokens}
        if batch > 1:  # sequences are seldom equally long, and padding takes a mask
            inputs["attention_mask"] = torch.ones_like(tokens)
            inputs["attention_mask"][0, 0] = 0
        return inputs | ({"decoder_input_ids": tokens} if self.model.config.is_encoder_decoder else {})

    def _weight(self, site: Site) -> PlannedWeight:
        values, step = self.model.get_parameter(site.name), self._plan.step_of.get(site.name)
        shape, cut = site.shape, self._cuts.get(site.module)
        slicing = cut.slicings[site.attribute] if cut else None
        shape = slicing.shard_shape(shape) if slicing else shape
        weight = PlannedWeight(values, shape, step, runtime.is_hopper(self._plan.device))
        values.requires_grad &= not weight.is_packed
        if self._lora and self._lora.adapts(site):
            *experts, n, k = weight.shape
            dtype = self._plan.settings.dtype or torch.float32  # PEFT's, until the engine casts them
            shapes = ((*experts, self._lora.rank, width) for width in (k, n))
            a, b = (nn.Parameter(torch.empty(each, dtype=dtype, device="meta")) for each in shapes)
            weight.adapter = LowRank(a, b)
            self.adapters += a, b
            self.adapters_elsewhere += (a.numel() + b.numel()) * (slicing.count - 1 if slicing else 0)
        return weight

    def _replace_linear(self, site: Site) -> None:
        weight, module = self._weight(site), self.model.get_submodule(site.name.rpartition(".")[0])
        if weight.adapter and len(weight.shape) == 2:
            module.register_forward_hook(partial(_add_lora, weight.adapter))
            weight.adapter = None
        if weight.step or len(weight.shape) == 3:
            module.forward = lambda x, *_: weight.gemm(x)

    def _replace_experts(self, path: str, sites: list[Site]) -> None:
        weights = [self._weight(site) for site in sites]
        module, parent = map(self.model.get_submodule, (path, path.rpartition(".")[0]))
        (parent if sites[0].kind is FlatExperts else module).forward = partial(_experts, weights)
        if sites[0].kind is BatchedExperts and set(parent._modules) == {"router", "experts", "shared_expert"}:
            mix_in(parent, SparseBlock)


@contextmanager
def _recomputing(tracker: MemoryTracker) -> Iterator[None]:
    tracker.mark()
    with FusedAttention():
        yield


def _cut(module: nn.Module, cut: Cut) -> None:
    """Makes it a rank's shard. The proxies of experts do not read the shapes of their parameters."""
    vars(module).update(cut.attributes)
    for name, slicing in cut.slicings.items():
        if slicing:
            parameter = module.get_parameter(name)
            parameter.data = parameter.new_empty(slicing.shard_shape(parameter.shape))


def _add_lora(adapter: LowRank, module: nn.Module, inputs: Any, y: torch.Tensor) -> torch.Tensor:
    """The steps of PEFT's Linear."""
    update: torch.Tensor = inputs[0].to(adapter.a.dtype) @ adapter.a.T @ adapter.b
    return (y + update * 2).to(y.dtype)


def _experts(
    weights: list[PlannedWeight], hidden_states: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    x, others = hidden_states, (*args, *kwargs.values())
    routing = next((t for t in others if t.is_floating_point()), x[..., 0])
    return run_experts(weights, x, routing)
