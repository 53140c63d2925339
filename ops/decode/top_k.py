"""A router's choice of experts."""

from typing import NamedTuple

import torch

from ...op_builder.all_ops import DecodeBuilder
from ..runtime import launch, typed

MAX_EXPERTS = 1024


class Router(NamedTuple):
    k: int
    sigmoid: bool = False  # or else a softmax gives the scores
    normalizes: bool = True  # the chosen scores, to a sum of 1
    scale: float = 1.0
    correction: torch.Tensor | None = None  # added to the scores for the choice alone
    groups: int = 1  # of experts, each as good as the sum of its two best
    top_groups: int = 1
    first_expert: int = 0  # of this rank. Ids count from it, and one before it is past the last expert.


def top_k(logits: torch.Tensor, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
    """The int32 ids and the fp32 weights [tokens, k], from contiguous fp32 logits. The first wins a tie."""
    tokens, experts = logits.shape
    if experts > MAX_EXPERTS:
        raise NotImplementedError(f"the router's kernel takes up to {MAX_EXPERTS} experts")
    if not logits.is_cuda:
        return reference(logits, router)
    ids, weights = (logits.new_empty(tokens, router.k, dtype=dtype) for dtype in (torch.int32, torch.float32))
    correction = (0, 0) if router.correction is None else typed(router.correction)
    tensors = logits.data_ptr(), *correction, ids.data_ptr(), weights.data_ptr()
    sizes = tokens, experts, router.k, router.groups, router.top_groups
    rule = router.sigmoid, router.normalizes, router.scale, router.first_expert
    launch(DecodeBuilder, "top_k", logits.device, (*tensors, *sizes, *rule))
    return ids, weights


def reference(logits: torch.Tensor, router: Router) -> tuple[torch.Tensor, torch.Tensor]:
    scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
    corrected = scores if router.correction is None else scores + router.correction
    merits = logits if router.correction is None else corrected
    if router.groups > 1:
        of_groups = corrected.unflatten(1, (router.groups, -1)).topk(2).values.sum(2)
        ranks = of_groups.argsort(descending=True, stable=True).argsort()
        is_out = (ranks >= router.top_groups).repeat_interleave(logits.shape[1] // router.groups, 1)
        merits = merits.masked_fill(is_out, -torch.inf)
    ids = merits.argsort(descending=True, stable=True)[:, : router.k]
    weights = scores.gather(1, ids)
    if router.normalizes:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    ids = torch.where(ids < router.first_expert, logits.shape[1], ids - router.first_expert)
    return ids.int(), weights * router.scale
