"""Quantizes each layer for the inputs that it gets from the quantized layers before it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ... import ops
from ...ops.quant import quantize_with_hessians
from ..config import ConfigError, Scheme
from ..layers import quantized_layers
from ..planning import Calibration, Plan, Site, Step
from ..progress import with_progress
from .hessians import Hessians, caller_of, inputs_of
from .replay import Batches, Replay, Stop, checked_batches, count_tokens
from .round_to_nearest import quantize_weight, searches
from .streamed import Reader, StreamedModel

MIN_TOKENS = 32  # a matrix that has seen fewer is rounded to nearest


class Calibrator:
    """Hands the pipeline its quantized weights. It works on a copy of the model, and only as far as asked."""

    def __init__(self, plan: Plan, batches: Batches, read: Reader | None = None) -> None:
        """Without `read`, the plan's model has its weights."""
        check_can_calibrate(plan)
        batches = checked_batches(batches, plan.model)
        self._tokens = sum(map(count_tokens, batches))
        self._left = {step.site.name for step in steps_to_quantize(plan)}
        self._results: dict[str, ops.QuantizedTensor] = {}
        self._matrices = 0
        self._uncalibrated: dict[str, int] = {}
        self._streamed = StreamedModel(plan, read)
        with self._running():
            self._replays = [Replay(self._streamed, batch) for batch in batches]

    @property
    def summary(self) -> Calibration:
        return Calibration(self._tokens, self._matrices, self._uncalibrated, MIN_TOKENS)

    def run_to_the_end(self) -> None:
        for _ in with_progress(self._streamed.layers, "calibrating"):
            if self._left:
                self._calibrate_next()
        while self._left:
            self._calibrate_next()
        del self._streamed, self._replays  # which hold on to the original weights

    def take(self, step: Step) -> ops.QuantizedTensor:
        while step.site.name in self._left:
            self._calibrate_next()
        return self._results.pop(step.site.name)

    def _calibrate_next(self) -> None:
        """Calibrates the first layer that a batch waits at, or once all are through, whatever is left."""
        streamed = self._streamed
        waiting = {replay: replay.next for replay in self._replays if replay.next}
        with self._running():
            if waiting:
                layer = min((call.layer for call in waiting.values()), key=list(streamed.layers).index)
                passes = {replay: call.run for replay, call in waiting.items() if call.layer is layer}
                with streamed.loaded(layer):
                    self._quantize(streamed.steps_in(layer.modules()), passes)
                    for replay in passes if self._left else ():
                        replay.advance()
                return
            self._quantize(
                streamed.steps_in(streamed.rest), {replay: replay.forward for replay in self._replays}
            )
            for layer in streamed.layers:  # those that no batch has reached
                if any(step.site.name in self._left for step in streamed.steps_in(layer.modules())):
                    with streamed.loaded(layer):
                        self._quantize(streamed.steps_in(layer.modules()), {})

    def _quantize(self, steps: list[Step], passes: dict[Replay, Callable[[], object]]) -> None:
        """Observes the weights' inputs in `passes`, and leaves the copy with their quantized values."""
        sites = {step.site: step.scheme for step in steps if step.site.name in self._left}
        hessians = {site: Hessians(site) for site in sites}
        for replay, run in passes.items() if sites else ():
            _observe(self._streamed.model, hessians, run, replay.mask)
        for site, scheme in sites.items():
            q, calibrated = _quantize_weight(site.stored_view(), hessians.pop(site), scheme)
            self._matrices += len(calibrated)
            if missed := int((~calibrated).sum()):
                self._uncalibrated[site.name] = missed
            self._results[site.name] = q.to("cpu")
            self._left.remove(site.name)
            if passes:  # in a new tensor, since the old one may be the original's own
                setattr(site.module, site.attribute, nn.Parameter(site.dequantized(q), False))

    @contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self._streamed.device.type, enabled=False):
            try:
                yield
            except (RuntimeError, IndexError, TypeError) as error:
                error.add_note("This happened while the model ran on the batches for calibration.")
                raise


def steps_to_quantize(plan: Plan) -> list[Step]:
    """All but those whose weights a checkpoint holds in their format already."""
    return [
        step
        for step in plan.steps
        if not any((held := plan.stored.get(s.name)) and held.has_format_of(step.scheme) for s in step.sites)
    ]


def check_can_calibrate(plan: Plan) -> None:
    if plan.settings.block.training == "fp8":
        raise ConfigError('"training": "fp8" keeps the weights unquantized; leave out calibration')
    if quantized_layers(plan.model):
        raise ConfigError("this model is already quantized; reload it to calibrate it")
    if not steps_to_quantize(plan):
        raise ConfigError(
            "there is no weight to calibrate; start from an unquantized checkpoint, and name a format for it"
        )


def _observe(
    model: nn.Module, hessians: dict[Site, Hessians], run: Callable[[], object], mask: torch.Tensor | None
) -> None:
    """Adds the inputs of one pass, which ends as soon as each weight has had its own."""
    by_attribute = {(site.module, site.attribute): each for site, each in hessians.items()}
    unseen = {site.module: site for site in hessians}

    def add(site: Site, caller: nn.Module, args: Any, kwargs: Any) -> None:
        for attribute, *inputs in inputs_of(site, caller, args, kwargs, mask):
            if each := by_attribute.get((site.module, attribute)):
                each.add(*inputs)  # type: ignore[arg-type]
        unseen.pop(site.module, None)
        if not unseen:
            raise Stop

    with ExitStack() as hooks, suppress(Stop):
        for site in unseen.values():
            hooks.enter_context(
                caller_of(site, model).register_forward_pre_hook(partial(add, site), with_kwargs=True)
            )
        run()


def _quantize_weight(
    weight: torch.Tensor, hessians: Hessians, scheme: Scheme
) -> tuple[ops.QuantizedTensor, torch.Tensor]:
    """Also returns which of its matrices were calibrated. The others are as `quantize_weight` gives them."""
    matrices, too_few = weight.reshape(-1, *weight.shape[-2:]).contiguous(), hessians.tokens < MIN_TOKENS
    if too_few.all():
        return quantize_weight(weight.contiguous(), scheme), ~too_few
    hessians.damp()
    hessians.sums[too_few] = 0  # which has no factors
    q, calibrated = quantize_with_hessians(matrices, hessians.sums, scheme.weights, scheme.group_size)
    if searches(scheme) and not calibrated.all():
        plain = quantize_weight(matrices[~calibrated], scheme)
        q.codes[~calibrated], q.scales[~calibrated] = plain.codes, plain.scales
    if weight.ndim == 2:
        q = replace(q, codes=q.codes[0], scales=q.scales[0], shape=weight.shape)
    return q, calibrated
