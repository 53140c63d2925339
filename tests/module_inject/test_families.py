"""benchmarks/families.py, and what it has found."""

import importlib

import pytest
import torch

from narrowcast.module_inject.planning import find_sites
from support import ROOT


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    return importlib.import_module


@pytest.mark.filterwarnings("ignore:a quantized weight is used outside")
def test_a_family_is_measured_and_its_row_replaces_the_old_one(benchmark, monkeypatch, tmp_path):
    families = benchmark("families")
    before = families.PAGE.read_text()
    monkeypatch.setattr(families, "PAGE", tmp_path / "models.md")
    families.PAGE.write_text(before.replace("| `gpt2` | GPT2LMHeadModel |", "| `gpt2` | stale |"))
    assert families.PAGE.read_text() != before
    families.write_row(("`gpt2`", "GPT2LMHeadModel", *families.measure("gpt2")))
    assert families.PAGE.read_text() == before


@pytest.mark.parametrize(
    ("family", "language_model"),
    [
        ("granite_speech", ("model.language_model.",)),
        ("phi4_multimodal", ("model.layers.",)),
        ("video_llama_3", ("model.language_model.",)),
        ("t5gemma2", ("model.encoder.text_model.", "model.decoder.")),
    ],
)
def test_only_the_language_model_is_quantized_without_a_rule(benchmark, family, language_model):
    with torch.device("meta"):
        model = benchmark("tiny_models").tiny_model(family)
    sites = [site for site in find_sites(model) if not site.skip_reason]
    assert {(site.name.startswith(language_model), bool(site.needs_rule)) for site in sites} == {
        (True, False),
        (False, True),
    }
