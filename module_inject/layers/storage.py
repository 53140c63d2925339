"""How a layer holds a quantized weight, in memory and in a state dict.

A weight `w` becomes two frozen parameters, `w_codes` (uint8) and `w_scales` (their bits, as int32): ZeRO
shards only parameters, and no cast touches integers. One in activation order has a third, `w_perm` (int32).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ...ops import QuantizedTensor
from ..config import Scheme
from .host_experts import HostExperts

CODES, SCALES, PERM, LAYOUT = "_codes", "_scales", "_perm", "_layout"
LAYOUT_VERSION = 3  # of the codes' bit order and the scales' type in a state dict


def layout_of(scheme: Scheme) -> str:
    """The text of a weight's tag."""
    return f"{scheme}{f' with {scheme.compact} scales' if scheme.compact else ''}, layout {LAYOUT_VERSION}"


class Storage(NamedTuple):
    """What a layer remembers of a weight that it holds quantized."""

    scheme: Scheme
    shape: torch.Size  # as stored: [out, in] or [experts, out, in]
    dtype: torch.dtype  # of the original
    scales_dtype: torch.dtype
    relative_error: float | None  # unknown if it was read quantized

    @property
    def tag(self) -> torch.Tensor:
        return torch.tensor(list(layout_of(self.scheme).encode()), dtype=torch.uint8)


def packed_tensors(q: QuantizedTensor) -> dict[str, torch.Tensor]:
    """What a layer holds of `q`, by the suffix of its name."""
    return {CODES: q.codes, SCALES: q.scales.view(torch.int32)} | ({} if q.perm is None else {PERM: q.perm})


class StoringModule(nn.Module):
    """Saves a tag beside each weight's codes, and checks that and their dtypes on loading."""

    storage: dict[str, Storage]
    on_host: HostExperts | None = None  # which then holds the codes and scales

    def host_tensors(self) -> dict[str, torch.Tensor]:
        return {} if self.on_host is None else self.on_host.tensors

    def _other_state(self) -> dict[str, torch.Tensor]:
        """What is saved beside the parameters: any tensors on the host, and the tags."""
        tags = {name + LAYOUT: held.tag for name, held in self.storage.items()}
        return tags if self.on_host is None else self.on_host.watched_tensors() | tags

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # save_16bit_model and zero_to_fp32 list each module's own buffers, and would otherwise lose the tags.
        if not recurse:
            for name, tensor in self._other_state().items():
                yield f"{prefix}.{name}".removeprefix("."), tensor

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update((prefix + name, tensor) for name, tensor in self._other_state().items())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        state_dict = dict(state_dict)
        for name, held in self.storage.items():
            _check_entries(state_dict, prefix + name, held)
            state_dict.pop(prefix + name + LAYOUT, None)
        *_, missing_keys, _, errors = args
        given = {}
        for name, own in self.host_tensors().items():
            if (saved := state_dict.pop(prefix + name, None)) is None:
                missing_keys.append(prefix + name)
            elif saved.shape != own.shape:
                errors.append(
                    f"{prefix}{name} was saved with shape {list(saved.shape)}, not {list(own.shape)}"
                )
            else:
                given[name] = saved
        if given and self.on_host is not None:
            self.on_host.load(given)
        super()._load_from_state_dict(state_dict, prefix, *args)


def check_tags(model: nn.Module, state_dict: dict[str, Any], prefix: str = "", *_: Any) -> None:
    for path, layer in model.named_modules():
        if layer is not model and isinstance(layer, StoringModule):
            for name, held in layer.storage.items():
                _check_entries(state_dict, f"{prefix}{path}.{name}", held)


def _check_entries(state_dict: dict[str, Any], key: str, held: Storage) -> None:
    # With strict=False this would be dropped. Our checkpoints have an empty placeholder under this name.
    if (values := state_dict.get(key)) is not None and values.numel():
        raise ValueError(
            f"the state dict has {key} unquantized, but the model holds it as {held.scheme}; "
            "load it before injecting, give that weight a null rule, or leave it out"
        )
    for suffix, dtype in ((CODES, torch.uint8), (SCALES, torch.int32), (PERM, torch.int32)):
        if (saved := state_dict.get(key + suffix)) is not None and saved.dtype != dtype:
            raise ValueError(
                f"the state dict has {key}{suffix} cast to {saved.dtype}, which loses its bits; "
                "cast only the tensors that are floating-point"
            )
    # Codes of two formats can have the same shape, so only the tag tells them apart.
    if (tag := state_dict.get(key + LAYOUT)) is None:
        if key + CODES in state_dict:
            raise ValueError(f"the state dict has {key}{CODES} but no {key}{LAYOUT}; load the two together")
    elif (saved := read_tag(tag)) != (layout := layout_of(held.scheme)):
        raise ValueError(
            f"{key} was saved as {saved}, but the model holds {layout}; "
            "use the config, and the release of narrowcast, that the checkpoint was made with"
        )


def read_tag(tag: torch.Tensor) -> str:
    return bytes(tag.byte().flatten().tolist()).decode(errors="replace")  # zero_to_fp32 makes it float
