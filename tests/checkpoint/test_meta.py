import pytest

from narrowcast.integrations.transformers.hub import Repository
from narrowcast.integrations.transformers.models import meta_model, read_config
from narrowcast.module_inject.planning.plan import make_plan
from narrowcast.module_inject.settings import Settings
from support import FAMILIES, tiny_model


def planned(model):
    plan = make_plan(model, Settings.parse({"narrowcast": {"weights": "fp6"}}))
    return [(step.sites[0].name, step.scheme, step.kernels) for step in plan.steps], plan.left_alone


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_without_weights_gets_the_plan_of_the_loaded_one(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    model = meta_model(read_config(Repository(tmp_path)))
    assert all(parameter.is_meta for parameter in model.parameters())
    assert planned(model) == planned(tiny_model(family))


def test_experts_of_another_kind_are_noticed_without_their_weights(tmp_path, monkeypatch):
    tiny_model("llama4_text").save_pretrained(tmp_path)
    model = meta_model(read_config(Repository(tmp_path)))
    monkeypatch.setattr(type(model.model.layers[0].feed_forward.experts), "forward", lambda self, x: x)
    assert "not a gated MLP" in planned(model)[1]["model.layers.0.feed_forward.experts.down_proj"]
