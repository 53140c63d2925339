"""KL divergence against size, for plain, calibrated and fitted checkpoints of one model.

python benchmarks/quality.py WORK --calibration articles.txt --text wikitext2-test.txt --code base_events.py

A case is a method and either a format, with an optional group size, or a size in GB. WORK keeps the
checkpoints and the original's predictions, so the cases can be run one by one.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import narrowcast
from narrowcast.cli import main as command
from narrowcast.cli.divergence import log_probabilities, score_windows
from narrowcast.module_inject.layers import quantized_layers
from tables import add_results_option, save_json

CASES = [
    *(f"plain:{format}" for format in ("int4", "fp4", "fp6_e2m3", "fp8")),
    *(f"calibrated:{format}" for format in ("int4", "int4/64", "int4/32", "fp4", "nvfp4", "fp6_e2m3")),
    "fitted:0.904",
]
WINDOWS, WINDOW_TOKENS = {"text": 16, "code": 8}, 512


def checkpoint(case: str, args: argparse.Namespace) -> Path:
    (method, choice), folder = case.split(":"), args.work / case.replace(":", "-").replace("/", "-")
    if not (folder / "config.json").exists():
        config = folder.with_name(f"{folder.name}.json")
        format, _, group_size = choice.partition("/")
        scheme = {"weights": format} | ({"group_size": int(group_size)} if group_size else {})
        config.write_text(json.dumps({"narrowcast": {} if method == "fitted" else scheme}))
        options = ["--config", config, *["--fit-gb", choice] * (method == "fitted")]
        options += ["--calibration", args.calibration, "--calibration-tokens", args.tokens] * (
            method != "plain"
        )
        start = time.process_time()
        command(["quantize", args.model, *map(str, (folder, *options))])
        print(f"{case} took {time.process_time() - start:.0f} s of processor time")
    return folder


def predictions_of_original(kind: str, windows: torch.Tensor, args: argparse.Namespace) -> list[torch.Tensor]:
    if not (path := args.work / f"{kind}.pt").exists():
        original = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(windows.device)
        torch.save([each.cpu() for each in log_probabilities(original, windows)], path)
    return torch.load(path, mmap=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--calibration", type=Path, required=True)
    parser.add_argument("--tokens", type=int, default=16384, help="to calibrate on")
    parser.add_argument("--case", action="append", help=f"may repeat (default: {' '.join(CASES)})")
    for kind in WINDOWS:
        parser.add_argument(f"--{kind}", type=Path, help="to judge on")
    add_results_option(parser)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    for case in args.case or CASES:
        model = narrowcast.from_pretrained(
            checkpoint(case, args), {"narrowcast": {"activations": "unquantized"}}
        )
        held = [
            layer.quantized(name) for layer in quantized_layers(model.to(device)) for name in layer.storage
        ]
        bits = 8 * sum(q.nbytes for q in held) / sum(q.shape.numel() for q in held)
        row = {"case": case, "gb": sum(p.nbytes for p in model.parameters()) / 1e9, "bits": bits}
        for kind in (kind for kind in WINDOWS if vars(args)[kind]):
            tokens = tokenizer(vars(args)[kind].read_text("utf-8"), verbose=False).input_ids
            windows = torch.tensor(tokens[: WINDOWS[kind] * WINDOW_TOKENS], device=device).view(
                -1, WINDOW_TOKENS
            )
            expected = (each.to(device) for each in predictions_of_original(kind, windows, args))
            scores = score_windows(windows, expected, log_probabilities(model, windows))
            before, after, kl = scores.mean(0)
            row |= {f"kl_{kind}": float(kl), f"perplexity_ratio_{kind}": float((after - before).exp())}
            row[f"median_window_kl_{kind}"] = float(scores[:, 2].quantile(0.5))
        print(json.dumps(row), flush=True)
        if args.results:
            path = args.results / "quality.json"
            cases = json.loads(path.read_text())["cases"] if path.exists() else {}
            save_json(args.results, "quality", {"cases": cases | {row.pop("case"): row}})


if __name__ == "__main__":
    main()
