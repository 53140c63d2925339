"""What narrowcast changes in other libraries. With no block and no injected model, a patch calls through."""

from .patching import import_after

# A library's module, and ours that patches it when it is imported.
PATCHES = (
    ("accelerate", "accelerate"),
    ("deepspeed", "deepspeed.patches"),
    ("deepspeed", "deepspeed.parallel"),
    ("peft", "peft.patches"),
    ("torch.optim.swa_utils", "averaging"),
    ("transformers.modeling_utils", "transformers.loading"),
    ("transformers.modeling_utils", "transformers.parallel"),
    ("transformers.modeling_utils", "transformers.saving"),
    ("transformers.modeling_utils", "transformers.fast_generate"),
    ("transformers.modeling_utils", "gradient_checkpointing.patches"),
    ("transformers.pipelines.base", "transformers.pipelines"),
    ("transformers.trainer", "transformers.trainer"),
    ("transformers.quantizers.auto", "transformers.quantizer"),
)


def install() -> None:
    for library, ours in PATCHES:
        import_after(library, f"{__name__}.{ours}")
