"""Draws the docs' plots from the JSON files in benchmarks/results. Needs the `plot` extra, and no GPU.

python benchmarks/plot.py docs/figures
"""

import argparse
import json
import statistics
from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

OURS, ALSO_OURS, PEERS = "#0b5fd4", ("#4b9bf5", "#7d4fd1"), ("#d9822b", "#3f9b62", "#8a8f98")
RESULTS = Path(__file__).with_name("results")
SMOOTHED = 10  # steps


def draw_lines(
    axes: Axes, title: str, unit: str, lines: Mapping[str, tuple[Mapping[str, float], str]]
) -> None:
    for label, (by_tokens, colour) in lines.items():
        axes.plot(list(by_tokens), list(by_tokens.values()), "o-", label=label, color=colour, markersize=4)
    axes.set(title=title, xlabel="tokens", ylabel=unit, ylim=0)
    axes.legend(frameon=False, loc="lower center", ncols=2)


def draw_bars(axes: Axes, title: str, unit: str, peer: float, ours: float) -> None:
    axes.bar_label(axes.bar(["bf16", "FP8"], [peer, ours], color=[PEERS[-1], OURS]), fmt="{:,.0f}")
    axes.set(title=title, ylabel=unit, yticks=[])


def draw_speed(folder: Path) -> None:
    gemm, layer, model, steps = (
        json.loads((RESULTS / f"{name}.json").read_text())
        for name in ("grouped_gemm", "moe_layer", "whole_model", "decode_step")
    )
    figure, panels = plt.subplots(
        1, 4, figsize=(12, 3.4), width_ratios=(3, 3, 1.3, 1.3), layout="constrained"
    )

    peers = zip(("DeepGEMM", "FBGEMM", "torch FP8 fast"), PEERS, strict=True)
    lines = {"narrowcast": (gemm["ours"], OURS)} | {name: (gemm[name], colour) for name, colour in peers}
    draw_lines(panels[0], "FP8 grouped GEMM", "share of the roofline", lines)
    lines = {
        name.upper(): (layer[name], colour)
        for name, colour in zip(("fp8", "fp6", "int4"), (OURS, *ALSO_OURS), strict=True)
    }
    lines["transformers bf16"] = dict.fromkeys(layer["fp8"], 1), PEERS[-1]
    draw_lines(panels[1], "A layer of experts", "speed against bf16", lines)

    stock, ours = [figures for name, figures in model.items() if name.startswith("bf16")], model["narrowcast"]
    decode, prefill = "tokens a second", "prefill of 8192, ms"
    rate = steps["Qwen3-30B-A3B, fp8"][f"{decode} at batch 1"]
    draw_bars(panels[2], "Qwen3-30B decode", decode, max(figures[decode] for figures in stock), rate)
    least = min(figures[prefill] for figures in stock if prefill in figures)
    draw_bars(panels[3], "and prefill", decode, 8192e3 / least, 8192e3 / ours[prefill])
    figure.suptitle(f"{gemm['device']}; higher is better", color=PEERS[-1], fontsize=9)
    figure.savefig(folder / "speed.svg", metadata={"Date": None})


def draw_training(folder: Path) -> None:
    curves = json.loads((RESULTS / "training_curves.json").read_text())
    figure, (whole, end) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for losses, label, colour in zip(
        curves["losses"].values(), ("bf16", "FP8"), (PEERS[0], OURS), strict=True
    ):
        whole.plot(range(1, len(losses) + 1), losses, label=label, color=colour, linewidth=0.8)
        steps = range(max(len(losses) // 2, SMOOTHED), len(losses) + 1)
        end.plot(steps, [statistics.mean(losses[step - SMOOTHED : step]) for step in steps], color=colour)
    whole.set(
        title=f"Training loss, the mean of {curves['seeds']} seeds", xlabel="step", ylabel="nats per byte"
    )
    whole.legend(frameon=False)
    end.set(title=f"Its second half, in means of {SMOOTHED} steps", xlabel="step")
    figure.suptitle(curves["device"], color=PEERS[-1], fontsize=9)
    figure.savefig(folder / "training.svg", metadata={"Date": None})


def draw_quality(folder: Path) -> None:
    cases = json.loads((RESULTS / "quality.json").read_text())["cases"]
    figure, panels = plt.subplots(1, 2, figsize=(11, 4.2), sharey=True, layout="constrained")
    for axes, kind, title in zip(panels, ("text", "code"), ("WikiText-2", "Python source"), strict=True):
        for method, colour in (("plain", PEERS[-1]), ("calibrated", OURS), ("fitted", PEERS[0])):
            own = {case.split(":")[1]: row for case, row in cases.items() if case.startswith(method)}
            points = {choice: (row["gb"], row[f"kl_{kind}"]) for choice, row in own.items()}
            axes.plot(*zip(*points.values(), strict=True), "o", label=method, color=colour)
            for choice, point in points.items():
                label = f"--fit-gb {choice}" if method == "fitted" else choice
                shift, side = (-6, "right") if choice in ("int4", "nvfp4") else (6, "left")
                axes.annotate(label, point, (shift, -3), textcoords="offset points", color=colour, ha=side)
        axes.set(title=title, xlabel="GB", xmargin=0.15, yscale="log")
    ticks = 0.01, 0.02, 0.05, 0.1, 0.2
    panels[0].set_yticks(ticks, map(str, ticks))
    panels[0].set_ylabel("KL divergence, nats a token; lower is better")
    panels[1].legend(frameon=False)
    figure.savefig(folder / "quality.svg", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where to write the plots")
    folder = parser.parse_args().folder
    plt.rcParams |= {
        "axes.spines.top": False,
        "axes.spines.right": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "",
    }
    draw_speed(folder)
    draw_training(folder)
    draw_quality(folder)


if __name__ == "__main__":
    main()
