"""How far a quantized language model is from its original, and which of its layers are to blame."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from ..module_inject.layers import QuantizedLayer

KV_PASS_TOKENS = 16  # a pass reads its own keys unquantized, so it is short


class MatmulsInFp32(TorchFunctionMode):
    """bf16 in and out with fp32 sums, as ever, but many times faster on a CPU without bf16 instructions."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        matmuls = (F.linear, torch._grouped_mm, F.scaled_dot_product_attention)
        if function not in matmuls or args[0].is_cuda:
            return function(*args, **kwargs or {})
        in_fp32 = (arg.float() if isinstance(arg, torch.Tensor) else arg for arg in args)
        return function(*in_fp32, **kwargs or {}).to(args[0].dtype)


def log_probabilities(
    model: nn.Module, windows: torch.Tensor, kv_cache: str | None = None
) -> Iterator[torch.Tensor]:
    """The log-probabilities of each window's next tokens.

    With `kv_cache`, a token reads its past from a cache in that format.
    """
    for batch in windows.split(4):
        with MatmulsInFp32():
            logits = model(batch).logits if kv_cache is None else _logits_with_cache(model, batch, kv_cache)
        yield from logits[:, :-1].float().log_softmax(-1)


def _logits_with_cache(model: Any, batch: torch.Tensor, format: str) -> torch.Tensor:
    # These import transformers, which is optional.
    from ..generation import plan_kv_cache
    from ..integrations.transformers.generation import CACHE_KEY

    cache = {CACHE_KEY: plan_kv_cache(model, format).new_cache(), "use_cache": True}
    return torch.cat([model(tokens, **cache).logits for tokens in batch.split(KV_PASS_TOKENS, 1)], 1)


def score_windows(
    windows: Iterable[torch.Tensor], expected: Iterable[torch.Tensor], given: Iterable[torch.Tensor]
) -> torch.Tensor:
    """A row for each window: the original's loss, the quantized model's, and the divergence between them."""
    divergence = partial(F.kl_div, reduction="batchmean", log_target=True)  # in nats a token
    scores = [
        (F.nll_loss(before, window[1:]), F.nll_loss(after, window[1:]), divergence(after, before))
        for window, before, after in zip(windows, expected, given, strict=True)
    ]
    return torch.tensor(scores)


def divergence_by_layer(original: Any, quantized: nn.Module, window: torch.Tensor) -> dict[str, float]:
    """An estimate of the divergence that each layer would cause if it alone were quantized, largest first.

    To second order that is half the mean square of the change in the log-probability of a token drawn from
    the original, and one backward pass gives that change for every layer.
    """
    squares: dict[str, float] = defaultdict(float)

    def compare(
        name: str, layer: nn.Module, _: nn.Module, args: Any, kwargs: Any, output: torch.Tensor
    ) -> None:
        if not output.requires_grad:  # a layer that is loaded on demand runs again, in the backward pass
            return
        with torch.no_grad():
            error = layer(*args, **kwargs) - output

        def weigh(gradient: torch.Tensor) -> None:
            squares[name] += float((gradient.float() * error).sum(-1).square().sum())

        output.register_hook(weigh)

    with ExitStack() as stack, torch.enable_grad(), MatmulsInFp32():
        for name, layer in quantized.named_modules():
            if isinstance(layer, QuantizedLayer):
                hook = partial(compare, name, layer)
                stack.enter_context(
                    original.get_submodule(name).register_forward_hook(hook, with_kwargs=True)
                )
        inputs = original.get_input_embeddings()(window[None]).detach().requires_grad_()
        predicted = original(inputs_embeds=inputs, use_cache=False).logits[0].float().log_softmax(-1)
        drawn = (
            predicted.detach().exp().multinomial(1, generator=torch.Generator(window.device).manual_seed(0))
        )
        predicted.gather(1, drawn).sum().backward()
    return {name: squares[name] / (2 * len(window)) for name in sorted(squares, key=lambda n: -squares[n])}
