"""What narrowcast changes in other libraries. For a model that is not injected, a patch calls through."""

from .patching import import_after

# A library's module, and ours that patches it when it is imported.
PATCHES = {
    "accelerate": f"{__name__}.accelerate",
    "deepspeed": f"{__name__}.deepspeed.patches",
    "peft": f"{__name__}.peft.patches",
    "torch.optim.swa_utils": f"{__name__}.averaging",
    "transformers.modeling_utils": f"{__name__}.transformers.saving",
    "transformers.trainer": f"{__name__}.transformers.trainer",
    "transformers.quantizers.auto": f"{__name__}.transformers.quantizer",
}


def install() -> None:
    for library, ours in PATCHES.items():
        import_after(library, ours)
