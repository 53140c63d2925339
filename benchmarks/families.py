"""Takes a tiny random model of each family through narrowcast on the CPU, and writes docs/models.md's table.

    python benchmarks/families.py --write      # every family
    python benchmarks/families.py gemma4 dbrx  # only these, with a traceback for a failure

Each is injected, saved, loaded, made to generate, and given an adapter that is trained and merged.
"""

import argparse
import copy
import re
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

import narrowcast
from narrowcast.generation import Generator
from narrowcast.integrations.transformers import has_transformers_generate, stock_generate
from narrowcast.module_inject.planning import tower_of
from tables import print_header, print_row
from tiny_models import model_class, tiny_model

PAGE = Path(__file__).resolve().parents[1] / "docs" / "models.md"
COLUMNS = ("family", "class", "quantized", "error", "noise", "result", "fast loop")
CONFIG = {"narrowcast": {"weights": "fp8", "activations": "unquantized"}}
LINES = re.compile("llama|qwen|gemma|mistral|ministral|phi|glm|granite|nemotron")
OTHERS = ("falcon", "gpt2")
NEEDS = {"gemma3n": "timm", "inkling_mm_model": "scipy"}  # for their vision towers
DRAFTS = "it drafts from another model's states, and does not run alone"
NOT_RUN = dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), DRAFTS) | {
    family: f"its vision tower needs {package}" for family, package in NEEDS.items() if not find_spec(package)
}
MOE_CLASS = re.compile(r"^class \w*(Experts|Moe|MoE|MOE|SparseMLP)\w*\(nn\.Module", re.MULTILINE)
TOKENS = torch.randint(3, 100, (2, 16), generator=torch.Generator().manual_seed(0))
TOLERANCE = 1e-3  # between two ways to compute the same logits in fp32


def families() -> Iterator[str]:
    """The model types that read text, and have experts or belong to one of the lines."""
    for family in sorted(CONFIG_MAPPING_NAMES):
        folder = Path(transformers.__file__).parent / "models" / model_type_to_module_name(family)
        has_experts = any(MOE_CLASS.search(path.read_text()) for path in folder.glob("modeling_*.py"))
        is_part = family.endswith("_text") and family.removesuffix("_text") in CONFIG_MAPPING_NAMES
        is_part &= family.removesuffix("_text") not in NEEDS
        if (has_experts or LINES.search(family) or family in OTHERS) and not is_part and model_class(family):
            yield family


def run(model: Any) -> torch.Tensor:
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, use_cache=False, **inputs).logits


@torch.no_grad()
def logits(model: Any) -> torch.Tensor:
    torch.manual_seed(0)
    return run(model)


def generate(model: Any) -> torch.Tensor:
    torch.manual_seed(0)
    with stock_generate():  # the fast loop has a column of its own
        output = model.generate(input_ids=TOKENS[:1], max_new_tokens=3)
    return getattr(output, "sequences", output)


def error(given: torch.Tensor, expected: torch.Tensor) -> float:
    """The median over tokens of the relative error. A token whose router flips would dominate a mean."""
    return ((given - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def require(holds: bool, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)


def require_same(given: Any, expected: torch.Tensor, what: str) -> None:
    difference = ((logits(given) - expected).norm() / expected.norm()).item()
    require(difference < TOLERANCE, f"{what} is off by {difference:.2%}")


def with_rounded_weights(stock: Any, model: Any, names: list[str]) -> Any:
    """transformers' own model, with the values that the quantized one holds."""
    rounded = copy.deepcopy(stock)
    for name in names:
        path, _, attribute = name.rpartition(".")
        rounded.get_parameter(name).data.copy_(getattr(model.get_submodule(path), attribute))
    return rounded


def with_noise(stock: Any, rows: Iterable[Any]) -> Any:
    """transformers' own model, with Gaussian noise as large as each weight's rounding error."""
    noisy = copy.deepcopy(stock)
    torch.manual_seed(0)
    for row in rows:
        if row.scheme:
            weight = noisy.get_parameter(row.name).data
            weight *= 1 + row.relative_error * torch.randn_like(weight)
    return noisy


def check_checkpoints(stock: Any, model: Any) -> None:
    expected = logits(model)
    with tempfile.TemporaryDirectory() as original, tempfile.TemporaryDirectory() as saved:
        stock.save_pretrained(original)
        require_same(narrowcast.from_pretrained(original, CONFIG), expected, "quantizing while loading")
        model.save_pretrained(saved)
        require_same(narrowcast.from_pretrained(saved), expected, "the saved model")


@torch.no_grad()
def fast_loop(model: Any) -> str:
    """Whether requests of mixed lengths run over the pool of pages. If they do, they must come out right."""
    is_autoregressive = has_transformers_generate(model) and "Diffusion" not in type(model).__name__
    if model.config.is_encoder_decoder or not is_autoregressive:
        return "no decoder-only model"
    prompts = [TOKENS[0].tolist(), TOKENS[1, :1].tolist(), TOKENS[1, :9].tolist()]
    options = {"do_sample": False, "eos_token_id": -1, "prefill_chunk_size": 12, "max_batch_size": 2}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "narrowcast")
        try:
            outputs = Generator(model).generate_batch(prompts, max_new_tokens=[4, 2, 3], **options)
        except UserWarning as fallback:
            reason = str(fallback).partition("because ")[2]
            return f"no: {'it computes with its mask or its length' if 'trial step' in reason else reason}"
    for prompt, output in zip(prompts, outputs.values(), strict=True):
        new = output.generated_tokens
        scores = model(input_ids=torch.tensor([prompt + new[:-1]]), use_cache=False).logits[0, -len(new) :]
        expected = scores.log_softmax(-1)[range(len(new)), new]
        require(torch.allclose(torch.tensor(output.logprobs), expected, 0, 2e-5), "the fast loop is off")
    return "yes"


def check_adapter(model: Any, names: list[str], has_ties: bool) -> None:
    """Trains LoRA on every quantized weight, and merges it."""
    modules = [name.removesuffix(".weight") for name in names if _is_linear(model, name)]
    if model.config.model_type == "nemotron_h":  # PEFT refuses these in its Mamba layers
        modules = [name for name in modules if not name.endswith(".out_proj")]
    parameters = [name for name in names if not _is_linear(model, name)]
    lora = peft.LoraConfig(r=4, target_modules=modules, target_parameters=parameters)
    adapted = narrowcast.get_peft_model(model, lora)
    optimizer = torch.optim.Adam([p for p in adapted.parameters() if p.requires_grad], lr=1e-3)
    losses = []
    for _ in range(3):
        scores = run(adapted)  # of tokens, or of a classifier's fewer labels
        loss = torch.nn.functional.cross_entropy(scores[:, :-1].mT, TOKENS[:, 1:] % scores.shape[-1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    require(losses[-1] < losses[0], "the adapter's loss does not fall")
    if not has_ties:  # PEFT would merge one layer's adapter into the weight that another uses too
        expected = logits(adapted)
        require_same(adapted.merge_and_unload(), expected, "the merged model")


def _is_linear(model: Any, name: str) -> bool:
    layer = model.get_submodule(name.rpartition(".")[0])
    return isinstance(layer, torch.nn.Linear | transformers.Conv1D)


def measure(family: str) -> tuple[str, ...]:
    """The cells of its row, from "quantized" on."""
    stock = tiny_model(family)
    expected = logits(stock)
    model = copy.deepcopy(stock)
    rows = narrowcast.inject(model, CONFIG).layers
    names = [row.name for row in rows if row.scheme]

    rounded = with_rounded_weights(stock, model, names)
    require_same(model, logits(rounded), "the quantized model")
    if model.can_generate():
        require(generate(model).equal(generate(rounded)), "it generates other tokens")
    check_checkpoints(stock, model)
    loop = fast_loop(model)
    measured = error(logits(model), expected)
    has_ties = any(row.scheme and "tied to" in row.note for row in rows)
    check_adapter(model, names, has_ties)
    noise = error(logits(with_noise(stock, rows)), expected)

    by_design = ("embedding", "router", "output head")
    rows = [row for row in rows if row.scheme or not (row.note in by_design or tower_of(stock, row.name))]
    share = sum(row.bytes_before for row in rows if row.scheme) / sum(row.bytes_before for row in rows)
    left: Counter[str] = Counter()
    for row in rows:
        left[row.note] += 0 if row.scheme else row.bytes_before
    result = "works" if share >= 0.95 else f"works; {left.most_common(1)[0][0]}"
    result += "; adapters on its tied weights do not merge" * has_ties
    return f"{share:.0%}", f"{measured:.1%}", f"{noise:.1%}", result, loop


def write_row(cells: tuple[str, ...]) -> None:
    """Adds or replaces a row of the table that ends the page."""
    rule = "|" + "---|" * len(COLUMNS) + "\n"
    text, table = PAGE.read_text().split(rule)
    rows = {row.split("`")[1]: row for row in (*table.splitlines(), "| " + " | ".join(cells) + " |")}
    PAGE.write_text(text + rule + "".join(rows[family] + "\n" for family in sorted(rows)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", help="model types; by default, all")
    parser.add_argument("--write", action="store_true", help="put their rows into docs/models.md")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    print_header(*COLUMNS)
    failed = []
    for family in args.families or families():
        try:
            cells = ("", "", "", f"not run: {NOT_RUN[family]}", "") if family in NOT_RUN else measure(family)
        except Exception as failure:  # one family must not hide the others
            if args.families:
                traceback.print_exc(limit=-4)
            failed.append(family)
            cells = "", "", "", f"fails: {str(failure).partition(chr(10))[0][:200]}", ""
        row = (f"`{family}`", model_class(family).__name__, *cells)
        print_row(row)
        if args.write:
            write_row(row)
    if failed:
        raise SystemExit(f"these failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
