"""The functions of other libraries that `import narrowcast` wraps."""

import gc
import inspect
import subprocess
import sys
from fnmatch import fnmatchcase
from types import FunctionType

import pytest
from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed import DeepSpeedEngine
from deepspeed.inference.config import DeepSpeedInferenceConfig
from peft import PeftModel, peft_model
from peft.tuners.tuners_utils import BaseTuner
from torch.optim.swa_utils import AveragedModel
from transformers import GenerationMixin, Pipeline, PreTrainedConfig, PreTrainedModel, Trainer, modeling_utils

from narrowcast.integrations import patching
from support import ROOT

# Each function's parameters. Its wrapper passes on those after a * unseen.
PATCHED = {
    AveragedModel.update_parameters: "self model",
    Accelerator.prepare: "self args *",
    DeepSpeedPlugin.fill_match: "self ds_key_long *",
    DeepSpeedEngine.__init__: "self args model optimizer model_parameters * mpu * config * mesh_device *",
    DeepSpeedInferenceConfig.__init__: "self * data",
    DeepSpeedEngine._configure_distributed_model: "self model",
    DeepSpeedEngine._cast_module_mixed_precision: (
        "self param_dtype buffer_dtype is_zero_init_model keep_pattern keep_params"
    ),
    DeepSpeedEngine._configure_bf16_optimizer: "self optimizer",
    DeepSpeedEngine._load_universal_checkpoint_buffers: "self checkpoint",
    DeepSpeedEngine.save_checkpoint: "self *",
    DeepSpeedEngine.save_16bit_model: "self *",
    DeepSpeedEngine._broadcast_model: "self",
    DeepSpeedEngine._configure_optimizer: "self client_optimizer model_parameters",
    DeepSpeedEngine._save_checkpoint: "self save_dir tag client_state exclude_frozen_parameters",
    DeepSpeedEngine._save_moe_checkpoint: "self save_dir tag client_state exclude_frozen_parameters",
    DeepSpeedEngine._load_checkpoint: "self load_dir tag *",
    BaseTuner.inject_adapter: "self model adapter_name *",
    PeftModel.save_pretrained: (
        "self save_directory safe_serialization selected_adapters save_embedding_layers is_main_process *"
    ),
    peft_model.get_peft_model_state_dict: "model state_dict adapter_name *",
    peft_model.set_peft_model_state_dict: "model peft_model_state_dict *",
    modeling_utils.get_hf_quantizer: "config quantization_config *",
    GenerationMixin.generate: "self * synced_gpus *",
    GenerationMixin.generate.__wrapped__: "self * synced_gpus *",
    PreTrainedModel._set_gradient_checkpointing: "self enable gradient_checkpointing_func *",
    PreTrainedModel.train: "self mode",
    PreTrainedModel._apply: "self fn *",
    GenerationMixin._get_stopping_criteria: "self *",
    Pipeline.check_model_type: "self supported_models",
    PreTrainedConfig.save_pretrained: "self save_directory *",
    PreTrainedModel.save_pretrained: "self save_directory *",
    Trainer.__init__: "self *",
    Trainer.save_model: "self *",
    Trainer._load_from_checkpoint: "self resume_from_checkpoint model",
    Trainer._load_best_model: "self",
}


def test_these_are_all_the_patches():
    gc.unfreeze()  # get_objects leaves out what conftest.py has frozen
    functions = [item for item in gc.get_objects() if type(item) is FunctionType]
    gc.freeze()
    ours = {f for f in functions if f.__code__.co_filename == patching.__file__ and "__wrapped__" in vars(f)}
    assert ours == PATCHED.keys()


@pytest.mark.parametrize("function", PATCHED, ids=lambda function: function.__qualname__)
def test_a_patched_function_has_the_known_parameters_and_is_in_the_manual(function):
    assert fnmatchcase(" ".join(inspect.signature(function).parameters), PATCHED[function])
    section = (ROOT / "docs/config.md").read_text().partition("## Patches")[2]
    assert f"`{function.__qualname__}`" in section


def test_a_library_is_patched_whether_it_is_imported_before_or_after(tmp_path):
    for name in ("early", "late"):
        (tmp_path / f"{name}.py").write_text("")
        (tmp_path / f"{name}_patch.py").write_text(f"import {name}; {name}.is_patched = True")
    program = f"""
import runpy, sys, early
import_after = runpy.run_path({patching.__file__!r})["import_after"]
import_after("early", "early_patch"), import_after("late", "late_patch")
assert early.is_patched and "late" not in sys.modules
import late
assert late.is_patched
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
