"""The oracle is a copy of the model that is checkpointed by transformers' own function."""

import copy
import gc
import weakref

import peft
import pytest
import torch
from torch import nn
from transformers.loss.loss_utils import ForCausalLMLoss

import narrowcast
from narrowcast.integrations.gradient_checkpointing import checkpoint, loss
from narrowcast.integrations.gradient_checkpointing.checkpoint import REPEATS
from narrowcast.integrations.gradient_checkpointing.pool import GraphPool
from support import PoolOnCpu, relative_error, tiny_model

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
LAYERS = 2


class Pair:
    """A model that may replay its layers, and its copy that may not."""

    def __init__(self, device, replays, family="qwen3_moe", weights="fp8", reentrant=False, **options):
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        model = tiny_model(family, dtype, attn_implementation="eager").to(device)
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        narrowcast.inject(model, {"narrowcast": {"weights": weights}})
        usual = {"r": 8, "target_modules": ["q_proj", "o_proj"], "init_lora_weights": False}
        self.lora = peft.LoraConfig(**usual | {"target_parameters": EXPERTS} | options)
        self.model = narrowcast.get_peft_model(model, self.lora).train()
        self.eager = copy.deepcopy(self.model)
        self.eager.gradient_checkpointing_enable({"use_reentrant": reentrant, "cuda_graphs": False})
        self.device, self.replays = device, replays

    def __iter__(self):
        return iter((self.model, self.eager))

    def batch(self, length=16):
        """Its tokens, its padding and its positions are new each time."""
        tokens = torch.randint(3, 128, (2, length))
        mask = torch.arange(length) < torch.randint(length // 2, length, (2, 1))
        positions = torch.arange(length)[None] * torch.randint(1, 9, ())
        inputs = {"input_ids": tokens, "labels": tokens, "attention_mask": mask, "position_ids": positions}
        return {name: tensor.to(self.device) for name, tensor in inputs.items()} | {"use_cache": False}

    def agree(self, run=None, length=16):
        """Compares what `run` returns, the gradients and the next random number. Counts the replays."""
        batch, seed, results = self.batch(length), int(torch.randint(2**31, ())), []
        self.replays.clear()
        for model in self:
            torch.manual_seed(seed)
            value = (run or backward)(model, batch)
            gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
            results.append((value, gradients, torch.rand(1, device=self.device)))
            model.zero_grad()
        assert all(gradient.any() for gradient in results[1][1].values())
        torch.testing.assert_close(*results, rtol=0, atol=0)
        return len(self.replays)

    def warm(self, run=None, length=16):
        assert [self.agree(run, length) for _ in range(REPEATS)] == [0] * (REPEATS - 1) + [2 * LAYERS]
        return self


def backward(model, batch):
    value = model(**batch).loss
    value.backward()
    return value


def layers(model):
    return model.get_base_model().model.layers


@pytest.fixture
def make(hopper_or_cpu, monkeypatch):
    kind, replays = PoolOnCpu if hopper_or_cpu == "cpu" else GraphPool, []
    capture = kind.capture

    def counting(*arguments):
        replay = capture(*arguments)
        return lambda tensors: replays.append(1) or replay(tensors)

    monkeypatch.setattr(checkpoint, "GraphPool", kind)
    monkeypatch.setattr(kind, "capture", counting)
    return lambda *args, **kwargs: Pair(hopper_or_cpu, replays, *args, **kwargs)


@pytest.mark.parametrize(
    ("family", "weights", "options"),
    [
        ("qwen3_moe", "fp6", {}),
        ("mixtral", "int4", {"target_parameters": None, "target_modules": "all-linear"}),
        ("gpt_oss", "fp4", {"target_parameters": None, "reentrant": True}),
        ("llama", "fp8", {"target_parameters": None, "target_modules": "all-linear", "lora_dropout": 0.3}),
    ],
)
def test_replayed_layers_train_to_the_same_bits(make, family, weights, options):
    pair = make(family, weights, **options)
    optimizers = {model: torch.optim.SGD(model.parameters(), 0.1) for model in pair}

    def step(model, batch):
        with torch.autocast(pair.device, torch.bfloat16, enabled=family == "llama"):
            value = model(**batch).loss
        value.backward()
        optimizers[model].step()
        return value

    pair.warm(step)
    assert [pair.agree(step) for _ in range(2)] == [2 * LAYERS] * 2


def test_passes_of_several_lengths_accumulate_in_any_order(make):
    pair = make().warm().warm(length=8)
    short, other = pair.batch(8), pair.batch()

    def interleaved(model, batch):
        first, second, third = (model(**each).loss for each in (batch, short, other))
        first.backward(retain_graph=True)
        (first + second * third).backward()
        return first, second, third

    assert pair.agree(interleaved) == 7 * LAYERS
    pair.warm(length=24)  # in a larger pool
    assert pair.agree(interleaved) == 7 * LAYERS


def test_a_parameters_hook_runs_once_and_an_idle_adapter_gets_no_gradient(make):
    pair, calls = make(), []
    for model in pair:
        layers(model)[0].idle = nn.Parameter(torch.ones(1, device=pair.device))
        layers(model)[0].self_attn.q_proj.lora_A.default.weight.register_hook(
            lambda g: calls.append(1) or 2 * g
        )
    pair.warm()
    assert len(calls) == 2 * REPEATS


def switch_adapter(pair, model):
    torch.manual_seed(1)
    model.add_adapter("other", pair.lora)
    model.set_adapter("other")


def move_weights(pair, model):
    for parameter in layers(model).parameters():
        old, parameter.data = parameter.data, parameter.data.clone()
        old.mul_(not old.is_floating_point())  # autograd may still hold the codes


CHANGES = {
    "adapter": switch_adapter,
    "addresses": move_weights,
    "scaling": lambda pair, model: [layer.self_attn.q_proj.scale_layer(2) for layer in layers(model)],
    "frozen": lambda pair, model: [layer.self_attn.q_proj.requires_grad_(False) for layer in layers(model)],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_has_changed_is_captured_again(make, change):
    pair = make().warm()
    for model in pair:
        CHANGES[change](pair, model)
    pair.warm()


def test_a_backward_pass_that_no_graph_can_serve_runs_the_layers_code(make):
    pair = make("llama", target_parameters=None, lora_dropout=0.3).warm()

    def moved_meanwhile(model, batch):
        value = model(**batch).loss
        move_weights(pair, model)
        value.backward()
        return value

    def penalty(model):
        torch.manual_seed(0)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        first = torch.autograd.grad(model(**pair.batch()).loss, trained, create_graph=True)
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(sum(g.square().sum() for g in first), trained)]
        )

    pair.replays.clear()
    assert relative_error(*map(penalty, pair)) < 0.03  # bf16 sums, in another order
    assert len(pair.replays) == 2 * LAYERS  # of the three passes, all but the one that autograd records
    assert pair.agree(moved_meanwhile) == LAYERS


def test_hooks_and_recorded_outputs_are_served_by_the_layers_code(make, caplog):
    pair = make().warm()
    assert pair.agree(lambda model, batch: backward(model, batch | {"output_router_logits": True})) == 0
    assert "records its router_logits" in caplog.text
    assert pair.agree() == 2 * LAYERS

    hooks = [layers(model)[0].mlp.register_forward_hook(lambda *call: 2 * call[-1]) for model in pair]
    assert pair.agree() == 2 * (LAYERS - 1)
    assert "it has a hook" in caplog.text
    for hook in hooks:
        hook.remove()
    assert pair.agree() == 2 * LAYERS


OUTSIDE = torch.ones((), requires_grad=True)
EFFECTS = {
    "writes to": lambda module, x: module.count.add_(1),
    "sets attributes": lambda module, x: setattr(module, "last", x.detach().clone()),
    "another generator": lambda module, x: x * torch.rand((), generator=torch.default_generator),
    "neither its input nor": lambda module, x: x * OUTSIDE,
    "communicates": lambda module, x: torch.ops._c10d_functional.wait_tensor(x),
    "synchronizing": lambda module, x: x * (x.sum().item() != 0),
}


class WithEffect(nn.Module):
    def __init__(self, inner, effect):
        super().__init__()
        self.inner, self.effect = inner, effect
        self.register_buffer("count", torch.zeros((), device=inner.weight.device))

    def forward(self, x):
        result = self.effect(self, x)
        return self.inner(result if getattr(result, "shape", None) == x.shape else x)


@pytest.mark.parametrize("reason", EFFECTS)
def test_a_layer_with_an_effect_that_a_replay_would_lack_is_not_captured(make, caplog, monkeypatch, reason):
    pair = make("llama", target_parameters=None)
    if (reason, pair.device) == ("synchronizing", "cpu"):
        pytest.skip("only a GPU is waited for")
    monkeypatch.setattr(checkpoint, "REPEATS", 1)
    for model in pair:
        layers(model)[0].input_layernorm = WithEffect(layers(model)[0].input_layernorm, EFFECTS[reason])
    assert pair.agree() == pair.agree() == 2 * (LAYERS - 1)
    assert caplog.text.count(reason) == 1
    assert torch.equal(*(layers(model)[0].input_layernorm.count for model in pair))


def test_lengths_that_never_repeat_are_not_captured(make, caplog, monkeypatch):
    monkeypatch.setattr(checkpoint, "WINDOW", 4)
    pair = make("llama", target_parameters=None)
    assert not any(pair.agree(length=length) for length in range(4, 8))
    assert "pack or pad" in caplog.text


def test_captures_stop_when_their_replays_do_not_pay_for_them(make, monkeypatch):
    monkeypatch.setattr(checkpoint, "REPEATS", 1)
    monkeypatch.setattr(checkpoint, "FIRST_CREDIT", checkpoint.CAPTURE_COST)
    pair, replayed = make("llama", target_parameters=None), []
    for calls in (checkpoint.CAPTURE_COST, 1, 1):
        pair.model.gradient_checkpointing_enable()  # which drops the graphs
        replayed.append(all(pair.agree() for _ in range(calls)))
    assert replayed == [True, True, False]


def test_the_graphs_end_with_checkpointing_or_with_the_model(make):
    pair = make()

    def warm_pool():
        pair.model.gradient_checkpointing_enable()
        return weakref.ref(layers(pair.warm().model)[0]._gradient_checkpointing_func._pool)

    pool = warm_pool()
    pair.model.gradient_checkpointing_disable()
    assert pool() is None  # without a collection, since a rollout does this at every step
    pool = warm_pool()
    del pair.model
    gc.collect()
    assert pool() is None


@pytest.mark.parametrize(
    "given", [{}, {"num_items_in_batch": 7}, {"shift_labels": torch.arange(18).view(2, 9)}]
)
def test_the_loss_in_chunks_is_that_of_transformers(monkeypatch, given):
    monkeypatch.setattr(loss, "CHUNK_VALUES", 4 * 32)
    logits, labels = torch.randn(2, 9, 32, requires_grad=True), torch.randint(32, (2, 9))
    labels[0, :6] = -100
    values = [function(logits, labels, 32, **given) for function in (loss.chunked_loss, ForCausalLMLoss)]
    torch.testing.assert_close(*((value, *torch.autograd.grad(value, logits)) for value in values))


def test_only_the_usual_loss_of_a_quantized_model_is_replaced_while_it_checkpoints():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    assert model.loss_function is ForCausalLMLoss
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    assert model.loss_function is loss.chunked_loss
    model.gradient_checkpointing_disable()
    assert model.loss_function is ForCausalLMLoss
    model.loss_function = print
    model.gradient_checkpointing_enable()
    assert model.loss_function is print
