"""Prints a benchmark's figures as Markdown tables and, with --results, saves them as CSV or JSON files."""

import argparse
import csv
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch


def add_results_option(parser: argparse.ArgumentParser) -> None:
    """There is no default folder, so that a trial run does not replace the published figures."""
    parser.add_argument("--results", type=Path, metavar="FOLDER", help="where to save the figures")


def device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"


def print_header(*cells: str) -> None:
    print()
    print_row(cells)
    print("|" + "---|" * len(cells))


def print_row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


class Table:
    """A table that is printed and, given a folder, saved there as NAME.csv after each row."""

    def __init__(self, folder: Path | None, name: str, *columns: str) -> None:
        self.folder, self.name, self.columns = folder, name, columns
        self.rows: list[dict[str, object]] = []
        print_header(*columns)

    def add(self, *cells: object) -> None:
        print_row(cells)
        self.rows.append(dict(zip(self.columns, cells, strict=True), device=device_name()))
        if self.folder is not None:
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / f"{self.name}.csv").open("w", newline="") as file:
                writer = csv.DictWriter(file, self.rows[0], lineterminator="\n")
                writer.writeheader()
                writer.writerows(self.rows)


def save_json(folder: Path | None, name: str, figures: Mapping[str, object], indent: int | None = 1) -> None:
    """For figures that plot.py draws."""
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"device": device_name(), **figures}, indent=indent)
        (folder / f"{name}.json").write_text(text + "\n")


def update_json(folder: Path | None, name: str, figures: Mapping[str, object]) -> None:
    """Keeps the figures of other runs."""
    if folder is not None:
        path = folder / f"{name}.json"
        others = json.loads(path.read_text()) if path.exists() else {}
        save_json(folder, name, others | {"device": device_name(), **figures})
