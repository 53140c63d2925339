"""How transformers checkpoints a layer, records its outputs and computes the loss."""

import inspect

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

import narrowcast
from narrowcast.integrations.gradient_checkpointing import checkpoint, loss
from support import PoolOnCpu, tiny_model

TOKENS = torch.arange(3, 11)[None]


def test_a_layer_is_captured_unless_the_model_is_recording_its_outputs(monkeypatch, caplog):
    monkeypatch.setattr(checkpoint, "GraphPool", PoolOnCpu)
    monkeypatch.setattr(checkpoint, "REPEATS", 1)
    model = tiny_model(num_hidden_layers=1).train()
    narrowcast.inject(model, {"narrowcast": {"weights": "fp8"}})
    model.gradient_checkpointing_enable()
    function = model.model.layers[0]._gradient_checkpointing_func
    assert model(TOKENS, output_router_logits=True).router_logits
    assert function._pool is None and "records its router_logits" in caplog.text
    model(TOKENS, labels=TOKENS).loss.backward()
    assert function._pool and model.loss_function is loss.chunked_loss


def test_our_loss_has_the_parameters_of_the_one_that_it_replaces():
    ours, stock = (list(inspect.signature(f).parameters)[:-1] for f in (loss.chunked_loss, ForCausalLMLoss))
    assert ours == stock
