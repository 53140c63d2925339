"""`Job`: what a model will be asked to do."""

from dataclasses import dataclass

from ..module_inject.planning import TOWER, Site


@dataclass(frozen=True)
class Generation:
    batch: int  # sequences on each rank
    length: int  # tokens in each, at the end
    prompt_length: int

    def __str__(self) -> str:
        prompt = f", from prompts of {self.prompt_length}" * (self.prompt_length < self.length)
        return f"generating {self.batch} x {self.length} tokens{prompt}"


@dataclass(frozen=True)
class Lora:
    rank: int
    targets: tuple[str, ...] = ()  # parts of names; by default, all but the head, routers and towers

    def adapts(self, site: Site) -> bool:
        if not self.targets:
            return not (site.skip_reason or site.unsupported_reason or site.needs_rule == TOWER)
        return any(is_named(site, target) for target in self.targets)


@dataclass(frozen=True)
class Training:
    batch: int  # sequences in a micro-batch
    length: int
    lora: Lora | None = None  # without it, all that is not packed is trained
    gradient_checkpointing: bool = False

    def __str__(self) -> str:
        what = f"LoRA of rank {self.lora.rank}" if self.lora else "every weight that is not packed"
        checkpointing = "with" if self.gradient_checkpointing else "without"
        return (
            f"training {what} on {self.batch} x {self.length} tokens, {checkpointing} gradient checkpointing"
        )


Job = Generation | Training


def is_named(site: Site, target: str) -> bool:
    return f".{target}." in f".{site.name}."
