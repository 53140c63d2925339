"""`--fit-gb`: turns a size into a config's rules."""

import json
import math
import re
from typing import Any

import torch

from ..module_inject.config import BLOCK, ConfigError
from ..module_inject.planning import Plan, Rules, forecast_report, packed_bytes
from ..module_inject.quantizers import CANDIDATES, Option, Reader, choose, measure_divergences


class Fit:
    """Making one checks that the size can be met, from the weights' shapes alone.

    A weight that one of the config's rules covers keeps that rule's scheme.
    """

    def __init__(self, plan: Plan, max_bytes: int) -> None:
        self._plan, rules = plan, Rules(plan.settings.block.rules)
        self._spare = max_bytes - forecast_report(plan).bytes_after
        self._sizes: dict[str, list[int]] = {}
        for step in plan.steps:
            if not any(True for site in step.sites for _ in rules.matches(site.name)):
                shape = step.site.shape
                self._sizes[step.site.name] = [sum(packed_bytes(shape, each)) for each in CANDIDATES]
                self._spare += sum(packed_bytes(shape, step.scheme))
        if not self._sizes:
            raise ConfigError("the config's rules cover every weight, so --fit-gb has nothing to choose")
        if (lacking := sum(map(min, self._sizes.values())) - self._spare) > 0:
            least = _rounded_up(max_bytes + lacking)
            raise ValueError(
                f"the weights do not fit in {max_bytes / 1e9:g} GB; the least is --fit-gb {least}"
            )

    def config(self, batch: torch.Tensor, read: Reader) -> dict[str, Any]:
        """The block, with a rule for each weight that is better off in another format than the block's."""
        divergences, block = measure_divergences(self._plan, batch, read), self._plan.settings.block
        # No gradient reaches some weights, such as those of a sparse attention's indexer, yet they matter.
        typical = torch.tensor(list(divergences.values())).mean(0).tolist()
        divergences = {name: each if any(each) else typical for name, each in divergences.items()}
        options = {name: list(map(Option, sizes, divergences[name])) for name, sizes in self._sizes.items()}
        before = {step.site.name: step.scheme for step in self._plan.steps}
        rules = {
            name: CANDIDATES[index].model_dump(exclude_unset=True)
            for name, index in choose(options, self._spare).items()
            if not CANDIDATES[index].has_format_of(before[name])
        }
        given = block.model_dump(mode="json", exclude_unset=True, exclude={"offload_experts"})
        return {BLOCK: given | {"rules": given.get("rules", {}) | rules}}


def as_json(config: dict[str, Any]) -> bytes:
    """With a line for each rule."""
    text = json.dumps(config, indent=2)
    return (
        re.sub(
            r"\{\n {8}(.*?)\n {6}\}", lambda rule: f"{{{' '.join(rule[1].split())}}}", text, flags=re.S
        ).encode()
        + b"\n"
    )


def _rounded_up(size: int) -> str:
    """In GB, to four digits."""
    unit = 10 ** max(len(str(size)) - 4, 0)
    return f"{math.ceil(size / unit) * unit / 1e9:g}"
