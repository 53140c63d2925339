"""A causal model's loss without fp32 logits, which would be the peak of a checkpointed step."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

CHUNK_VALUES = 2**25


def choose_loss(model: Any) -> None:
    """Ours while the model checkpoints its layers, unless it has another than the usual one."""
    if vars(model).get("_loss_function", chunked_loss) is chunked_loss:
        vars(model).pop("_loss_function", None)
        is_usual = LOSS_MAPPING.get(getattr(model, "loss_type", "")) is ForCausalLMLoss
        if is_usual and any(getattr(module, "gradient_checkpointing", False) for module in model.modules()):
            model.loss_function = chunked_loss


def chunked_loss(
    logits: torch.Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Any = None,
    ignore_index: int = -100,
    shift_labels: Any = None,
    **_: Any,
) -> Any:
    """transformers' own, on a chunk of the tokens at a time, each of them checkpointed."""
    if logits.numel() <= CHUNK_VALUES:
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    count = (shift_labels != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    loss = partial(checkpoint, ForCausalLMLoss, use_reentrant=False, preserve_rng_state=False)
    rows = max(CHUNK_VALUES // vocab_size, 1)
    chunks = zip(logits.reshape(-1, vocab_size).split(rows), shift_labels.flatten().split(rows), strict=True)
    return sum(loss(chunk, None, vocab_size, count, ignore_index, targets) for chunk, targets in chunks)
