"""The private names of DeepSpeed that narrowcast uses. tests/distributed runs the engines themselves."""

import inspect
from types import SimpleNamespace

import deepspeed
import pytest
import torch
from deepspeed import DeepSpeedEngine, get_accelerator
from deepspeed.module_inject.auto_ep_config import validate_autoep_config
from deepspeed.moe.ep_experts import GroupedExperts
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS, DeepSpeedConfig
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import AsyncPartitionedParameterSwapper
from deepspeed.runtime.zero.partition_parameters import Init, ZeroParamStatus
from deepspeed.utils import groups
from torch import nn

from narrowcast.integrations.deepspeed import moe
from narrowcast.integrations.transformers.generation import IDLE_HOOKS
from narrowcast.module_inject.expert_marks import copy_marks

# A function that needs a process group, and the attributes that it must still set or call.
USES = {
    DeepSpeedEngine.__init__: "_configure_distributed_model _configure_bf16_optimizer client_optimizer",
    DeepSpeedEngine._configure_distributed_model: "_cast_module_mixed_precision set_deepspeed_parallelism",
    DeepSpeedEngine._configure_checkpointing: "checkpoint_engine",
    DeepSpeedEngine._load_checkpoint: "_load_universal_checkpoint_buffers load_module_state_dict",
    DeepSpeedEngine.load_module_state_dict: "FROZEN_PARAM_FRAGMENTS",
    DeepSpeedEngine._broadcast_model: "is_moe_param group_name expert_data_parallel_group",
    DeepSpeedEngine._configure_optimizer: "has_moe_layers",
    DeepSpeedEngine._configure_expert_parallel: "expert_parallel_config enabled",
    DeepSpeedEngine.autotp_size: "tensor_parallel_config autotp_size",
    DeepSpeedEngine._load_universal_checkpoint_buffers: "module _get_buffer_names",
    DeepSpeedEngine._set_distributed_vars: "world_size",
    DeepSpeedEngine.destroy: "_destroyed",
    Init.__init__: "local_device remote_device keep_in_fp32_modules param_swapper",
    Init._convert_to_deepspeed_param: "ds_id ds_shape ds_numel ds_status convert_to_zero_parameters",
}
PARAMETERS = {
    deepspeed.initialize: "args model optimizer model_parameters config config_params mpu mesh_param",
    Init.__init__: "module config_dict_or_path param_swapper dtype",
    AsyncPartitionedParameterSwapper.__init__: "ds_config model_dtype",
    AsyncPartitionedParameterSwapper.swappable_tensor: "param numel",
    DeepSpeedEngine.__init__: "config_class",
    DeepSpeedEngine.load_module_state_dict: "checkpoint",
    groups._create_expert_and_data_parallel: "expert_parallel_size_",
    groups._get_expert_parallel_group: "group_name",
    validate_autoep_config: "config world_size pp_size tp_size sp_size zero_stage",
}


def name_of(function):
    return function.__qualname__


@pytest.mark.parametrize("function", USES, ids=name_of)
def test_a_function_uses_the_known_attributes(function):
    assert set(USES[function].split()) <= set(inspect.unwrap(function).__code__.co_names)


@pytest.mark.parametrize("function", PARAMETERS, ids=name_of)
def test_a_function_has_the_known_parameters(function):
    assert set(PARAMETERS[function].split()) <= inspect.signature(function).parameters.keys()


def test_the_engines_hooks_and_a_gathered_parameter_are_known_by_name():
    engine = SimpleNamespace(module=nn.Identity())
    DeepSpeedEngine._create_module_forward_pre_hook(engine)
    DeepSpeedEngine._create_module_forward_post_hook(engine)
    before, after = *engine.module._forward_pre_hooks.values(), *engine.module._forward_hooks.values()
    assert before.__module__ in IDLE_HOOKS and after.__module__ in IDLE_HOOKS
    assert "AVAILABLE" in ZeroParamStatus.__members__


def test_stage_0s_optimizer_for_16_bits_clips_by_a_norm_without_the_experts(monkeypatch):
    monkeypatch.setattr(deepspeed.comm, "get_rank", lambda: 0)
    shared, expert = (nn.Parameter(torch.zeros(1, device=get_accelerator().device_name())) for _ in range(2))
    expert.allreduce = False
    optimizer, norms = FP16_UnfusedOptimizer(torch.optim.SGD([shared, expert]), verbose=False), []
    optimizer.overflow_checker = SimpleNamespace(check=lambda: False)  # which asks the other ranks
    optimizer.unscale_and_clip_grads = norms.append
    (3 * shared + 4 * expert).backward()
    optimizer.step()
    assert norms == [optimizer._global_grad_norm] == [3]
    assert [p.grad.item() for p in optimizer.fp16_groups[0] if is_moe_param(p)] == [4]


def test_a_group_of_experts_is_named_by_its_size():
    assert 'f"ep_size_{expert_parallel_size_}"' in inspect.getsource(groups._create_expert_and_data_parallel)


def test_zero_asks_the_swapper_what_to_swap():
    assert "self.param_swapper.swappable_tensor(" in inspect.getsource(Init)


def test_a_config_is_parsed_without_an_engine():
    offload = {"device": "nvme", "nvme_path": "drive", "buffer_size": 7, "buffer_count": 3}
    config = {"train_batch_size": 1, "bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
    parsed = DeepSpeedConfig(config | {"zero_optimization": {"stage": 3, "offload_param": offload}}, None)
    assert parsed.zero_optimization_stage == 3 and parsed.optimizer_name in DEEPSPEED_OPTIMIZERS
    assert parsed.bfloat16_config.enabled and not parsed.float16_config.enabled
    assert not parsed.expert_parallel_config.enabled
    swapped = parsed.zero_config.offload_param
    assert (str(swapped.nvme_path), swapped.buffer_size, swapped.buffer_count) == ("drive", 7, 3)


def test_a_model_names_the_tensors_that_stay_in_fp32():
    model = nn.ModuleDict({"router": nn.Linear(2, 2, bias=False), "other": nn.Linear(2, 2)})
    model._keep_in_fp32_modules_strict = ["router"]
    [(name, tensor, is_buffer)] = tensors_to_keep_in_fp32(
        model, keep_in_fp32_pattern(model, "auto", torch.bfloat16)
    )
    assert name == "router.weight" and tensor is model["router"].weight and not is_buffer


def test_a_moe_layer_names_and_marks_its_own_experts():
    model = nn.ModuleDict({"moe": (layer := MoE(4, nn.Linear(4, 4), num_experts=4, ep_size=2))})
    assert moe.split_layers(model) == {"moe": layer}
    assert (layer.num_experts, layer.num_local_experts, layer.deepspeed_moe.ep_group) == (4, 2, None)
    matches = filter(None, map(moe.EXPERT_KEY.fullmatch, model.state_dict()))
    assert {match.groups() for match in matches} == {
        ("moe", i, p) for i in "01" for p in (".weight", ".bias")
    }

    original, codes = model.get_parameter(f"moe{moe.EXPERTS}0.weight"), nn.Parameter(torch.ones(1))
    copy_marks(original, [codes])
    assert is_moe_param(codes) and vars(codes) == vars(original)


def test_auto_eps_experts_multiply_through_their_hook():
    experts, calls = GroupedExperts(8, 16, 2, use_grouped_mm=False), []

    def grouped_mm(x, weight, ends):
        calls.append((weight.shape, ends.tolist()))
        return x.new_zeros(len(x), weight.shape[1])

    assert experts.grouped_mm_fn is None
    experts.grouped_mm_fn = grouped_mm
    experts(torch.ones(5, 8), torch.tensor([2, 3]))
    assert calls == [((2, 16, 8), [2, 5]), ((2, 16, 8), [2, 5]), ((2, 8, 16), [2, 5])]
