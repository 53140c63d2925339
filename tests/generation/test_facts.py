"""A call walks the model again if, and only if, something in it was touched."""

import copy
from functools import partial
from unittest import mock

import peft
import pytest
import torch

from decoding import dense_model, prompts
from narrowcast.generation import Generator, generate
from narrowcast.generation.facts import ModelFacts

CHANGES = {
    "an attribute": lambda mlp: setattr(mlp, "hidden_size", 1),
    "an attribute's type": lambda mlp: setattr(mlp, "hidden_size", float(mlp.hidden_size)),
    "a new attribute": lambda mlp: setattr(mlp, "scale", 2.0),
    "an attribute's name": lambda mlp: vars(mlp).update(renamed=vars(mlp).pop("extras")),
    "a list in a tuple": lambda mlp: mlp.extras[0].append(1),
    "a dict in a tuple": lambda mlp: mlp.extras[1].update(key=2),
    "a scalar on the host": lambda mlp: mlp.extras[2].add_(1),
    "the config": lambda mlp: mlp.config.rope_parameters.update(rope_theta=2.0),
    "a config inside it": lambda mlp: setattr(mlp.config.inner, "hidden_size", 1),
    "the mode": lambda mlp: mlp.act_fn.train(),
    "a module": lambda mlp: setattr(mlp, "act_fn", type(mlp.act_fn)().eval()),
    "a class": lambda mlp: setattr(mlp, "__class__", type("Other", (type(mlp),), {})),
    "a hook": lambda mlp: mlp.register_forward_hook(print),
    "a hook before": lambda mlp: mlp.register_forward_pre_hook(print),
    "a buffer": lambda mlp: mlp.register_buffer("scale", torch.ones(1)),
    "a parameter": lambda mlp: setattr(mlp.up_proj, "bias", torch.nn.Parameter(torch.ones(64))),
    "an address": lambda mlp: setattr(mlp.up_proj.weight, "data", mlp.up_proj.weight.data.clone()),
    "a stride": lambda mlp: mlp.up_proj.weight.t_(),
    "a shape": lambda mlp: setattr(mlp.up_proj.weight, "data", mlp.up_proj.weight.data[:1]),
    "a dtype": lambda mlp: setattr(mlp.up_proj.weight, "data", mlp.up_proj.weight.data.view(torch.int32)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_facts_are_found_again_after_a_change_to(change):
    model = dense_model().requires_grad_(False)
    mlp = model.model.layers[1].mlp
    model.model.rope_deltas, mlp.extras = None, ([], {"key": 1}, torch.tensor(0.0))
    mlp.config.inner, facts, question = copy.deepcopy(mlp.config), ModelFacts(), mock.Mock()

    def walks():
        facts.refresh(model)
        facts.ask(question, model)
        return question.call_count

    assert walks() == 1
    mlp.up_proj.weight.mul_(2)
    model.model.rope_deltas = torch.zeros(1)  # as each call of a vision model does
    assert walks() == 1
    CHANGES[change](mlp)
    assert walks() == 2


@pytest.mark.parametrize("has_adapter", [False, True])
def test_an_untouched_model_is_not_walked_again(has_adapter):
    model = dense_model()
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    call = partial(Generator(model), **prompts("cpu"), max_new_tokens=2)
    with mock.patch.object(generate, "Fingerprint", wraps=generate.Fingerprint) as spy:
        for _ in range(4):
            call()
    assert spy.call_count == 2  # the second call is the first that finds a kept step


def test_a_hook_that_is_added_after_many_calls_is_noticed():
    call = partial(Generator(model := dense_model()), **prompts("cpu"), max_new_tokens=2)
    for _ in range(3):
        call()
    model.model.norm.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="model.norm has a hook"):
        call()
