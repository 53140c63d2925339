"""The ranks that share one model, and their collectives."""

from dataclasses import dataclass
from typing import Any, NoReturn, cast

import torch
import torch.distributed as dist

from ...ops.runtime import needs_gradient

_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13


@dataclass(frozen=True, eq=False)
class Group:
    """`all_reduce`, `all_gather` and `broadcast` can be traced and captured, and never wait for the host."""

    process_group: dist.ProcessGroup
    rank: int
    size: int
    name: str  # DeepSpeed's, by which it finds the ranks that hold the same shards
    device: torch.device  # where its collectives want their tensors

    def all_reduce(self, x: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks. It may overwrite `x`."""
        if needs_gradient(x):
            return cast(torch.Tensor, _NoGradient.apply(x, self.all_reduce(x.detach().clone())))
        x = x.contiguous()
        dist.all_reduce(x, group=self.process_group)
        return x

    def all_gather(self, x: torch.Tensor) -> torch.Tensor:
        """[ranks, ...]: each rank's `x`."""
        if needs_gradient(x):
            return cast(torch.Tensor, _NoGradient.apply(x, self.all_gather(x.detach())))
        gathered = x.new_empty(self.size * x.numel())
        _all_gather_single(gathered, x.contiguous().view(-1), group=self.process_group)
        return gathered.view(self.size, *x.shape)

    def broadcast(self, x: torch.Tensor) -> torch.Tensor:
        """Overwrites `x`, which is contiguous, with the first rank's."""
        dist.broadcast(x, dist.get_global_rank(self.process_group, 0), self.process_group)
        return x

    def all_gather_object(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.process_group)
        return values

    def all_to_all(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Sends `sent[r]` of the rows to rank r, and returns the `received[r]` rows from each."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, self.process_group)
        return result

    def __deepcopy__(self, memo: object) -> "Group":
        return self


class _NoGradient(torch.autograd.Function):
    """Raises in the backward pass, which would otherwise miss the other ranks' parts without a word."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> NoReturn:
        raise RuntimeError("a tensor-parallel model has no gradients; to train, use expert_parallel or ZeRO")
