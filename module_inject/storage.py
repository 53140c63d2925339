"""How a layer holds a quantized weight, in memory and in a state dict.

A weight `w` becomes two frozen parameters, `w_codes` (uint8) and `w_scales` (the bits of fp32, as int32):
ZeRO shards only parameters, and no cast touches integers.
"""

import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..ops.formats import Format, get_format
from ..ops.packing import is_in_blocks, repack_stream
from .config import Scheme

CODES, SCALES, LAYOUT = "_codes", "_scales", "_layout"
LAYOUT_VERSION = 2  # of the bit order in a state dict. In layout 1, every row was a plain bit stream


class Storage(NamedTuple):
    """What a layer remembers of a weight that it holds quantized."""

    scheme: Scheme
    shape: torch.Size  # as stored: [out, in] or [experts, out, in]
    dtype: torch.dtype  # of the original
    relative_error: float

    @property
    def layout(self) -> str:
        return f"{self.scheme}, layout {LAYOUT_VERSION}"

    @property
    def tag(self) -> torch.Tensor:
        return torch.tensor(list(self.layout.encode()), dtype=torch.uint8)

    @property
    def format(self) -> Format:
        assert self.scheme.weights is not None
        return get_format(self.scheme.weights)

    @property
    def differs_from_layout_1(self) -> bool:
        return is_in_blocks(self.format, self.shape[-1])

    def from_layout_1(self, codes: torch.Tensor) -> torch.Tensor:
        return repack_stream(codes, self.format, self.shape[-1])


class StoringModule(nn.Module):
    """Saves a tag beside each weight's codes, and checks it on loading."""

    storage: dict[str, Storage]
    layout_1_digests: dict[str, bytes]  # of codes that were repacked on loading, until their next use

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "layout_1_digests" not in state and any(
            h.differs_from_layout_1 for h in state["storage"].values()
        ):
            raise ValueError(
                f"this model was pickled with its codes in layout 1, but layers hold {LAYOUT_VERSION}; "
                "load a state dict of it, or inject the original model again"
            )
        super().__setstate__({"layout_1_digests": {}} | state)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, torch.Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # save_16bit_model and zero_to_fp32 list each module's own buffers, and would otherwise lose the tags.
        if not recurse:
            for name, held in self.storage.items():
                yield f"{prefix}.{name}{LAYOUT}".removeprefix("."), held.tag

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._finish_migration()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, held in self.storage.items():
            destination[prefix + name + LAYOUT] = held.tag

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._finish_migration()
        state_dict, digests = dict(state_dict), {}
        for name, held in self.storage.items():
            key = prefix + name
            tag, codes = state_dict.pop(key + LAYOUT, None), state_dict.get(key + CODES)
            version = None if tag is None else _saved_version(key, tag, held)
            if version == LAYOUT_VERSION or codes is None or not held.differs_from_layout_1:
                continue
            _check_migration(key, version, codes, getattr(self, name + CODES))
            state_dict[key + CODES], digests[name] = held.from_layout_1(codes), _digest(codes)
        super()._load_from_state_dict(state_dict, prefix, *args)
        self.layout_1_digests = digests

    def _finish_migration(self) -> None:
        # After load_state_dict, DeepSpeed writes a ZeRO-2 checkpoint's frozen parameters a second time, as
        # they were saved and past every hook.
        while self.layout_1_digests:
            name, digest = self.layout_1_digests.popitem()
            codes = getattr(self, name + CODES).data
            if _digest(codes) == digest:
                codes.copy_(self.storage[name].from_layout_1(codes))


def _saved_version(key: str, tag: torch.Tensor, held: Storage) -> int:
    saved = bytes(tag.byte().tolist()).decode(errors="replace")  # zero_to_fp32 makes it float
    scheme, _, version = saved.rpartition(", layout ")
    # Codes of two formats can have the same shape, so nothing else would notice.
    if scheme != str(held.scheme):
        raise ValueError(
            f"{key} was saved as {saved}, but the model holds {held.layout}; "
            "inject with the config that the checkpoint was made with"
        )
    if not (version.isdecimal() and 1 <= int(version) <= LAYOUT_VERSION):
        raise ValueError(
            f"{key} was saved in layout {version}, but this narrowcast reads layouts 1 to {LAYOUT_VERSION}; "
            "upgrade narrowcast"
        )
    return int(version)


def _check_migration(key: str, version: int | None, saved: torch.Tensor, own: torch.Tensor) -> None:
    if version is None:
        raise ValueError(
            f"the state dict has {key}{CODES} but no {key}{LAYOUT}, so the order of its bits is unknown; "
            "load the two together, or inject the original model again and load only the other parameters"
        )
    # ZeRO-3 saves placeholders in the state dict, and restores its flat shards past every hook.
    if hasattr(own, "ds_id") or saved.numel() == 0 < own.numel():
        raise ValueError(
            f"{key} was saved in layout 1, which cannot be repacked in ZeRO-3's shards; load a whole state "
            "dict before the engine starts, or inject the original model again and load only the other "
            "parameters"
        )
    if saved.shape != own.shape:
        raise ValueError(f"{key}{CODES} was saved with shape {list(saved.shape)}, not {list(own.shape)}")


def _digest(codes: torch.Tensor) -> bytes:
    return hashlib.sha256(codes.detach().byte().cpu().contiguous().numpy().data).digest()
