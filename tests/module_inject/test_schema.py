import json
from importlib import resources

import jsonschema
import pytest

from narrowcast.module_inject.config import Block, ConfigError, Offload, parse_block
from narrowcast.ops.quant.formats import ALIASES, FORMATS
from support import ROOT

SCHEMA = json.loads(resources.files("narrowcast").joinpath("config.schema.json").read_text())
FP8 = {"weights": "fp8"}
BLOCKS = [
    *(json.loads(path.read_text())["narrowcast"] for path in sorted(ROOT.glob("examples/*.json"))),
    *({"weights": name} for name in [*ALIASES, *FORMATS, "int8", 8]),
    *(FP8 | {"group_size": size} for size in [1, 0, "row", "tensor", "column", [128, 128], [64, 64], None]),
    *(
        FP8 | {key: value}
        for key in ("activations", "training", "kv_cache")
        for value in ["auto", "fp8", "unquantized", "frozen", "int4", None]
    ),
    *(FP8 | {"offload_experts": value} for value in [{}, True, {"gpu_cache_gb": -1}, {"cache": 1}]),
    *(FP8 | {"rules": {"x": rule}} for rule in [None, "fp6", {"group_size": 32}, {"training": "fp8"}]),
    FP8 | {"weight": "fp8"},
]


def test_the_schema_has_every_key():
    block, scheme = (SCHEMA["$defs"][name]["properties"] for name in ("block", "scheme"))
    assert {*block, *scheme} == set(Block.model_fields)
    assert set(block["offload_experts"]["properties"]) == set(Offload.model_fields)


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_the_schema_takes_what_the_parser_takes(block):
    is_valid = jsonschema.Draft202012Validator(SCHEMA).is_valid({"narrowcast": block})
    try:
        parse_block({"narrowcast": block})
    except ConfigError:
        assert not is_valid
    else:
        assert is_valid
