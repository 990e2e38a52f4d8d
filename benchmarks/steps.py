"""Times whole training steps, ours through `Trainer.step` and PyTorch's, and exits with 1 if a target is missed.

python -m benchmarks.steps --device cuda --chart steps.svg
"""

import argparse
import csv
import io
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks import step_workers
from benchmarks.architectures import MODELS

Figures = dict[str, dict[str, Any]]  # by contender
Results = dict[str, Figures]  # by "<model> <precision>"
_LOSS_TOLERANCE = {"float32": 0.01, "tf32": 0.02, "bfloat16": 0.05}
# By device: how many times as fast as the better peer, in the geometric mean and at worst.
_SPEED_TARGETS = {"cuda": (1.2, 0.9), "cpu": (1.3, 1.0)}
_MEMORY_LIMIT, _START_LIMITS = 1.1, {"ours": 10.0, "warm": 3.0}


def _measure_wave(options: argparse.Namespace, folder: Path, models: list[str]) -> Results:
    """All contenders prepare at once. Then each is timed while the others wait."""
    contenders = ["pytorch", "ours", *["warm"] * (options.device == "cuda")]
    cases, results = list(product(models, options.precisions, contenders)), Results()
    with ExitStack() as stack:

        def start(who: str, model: str, precision: str) -> subprocess.Popen[str]:
            worker = stack.enter_context(
                step_workers.start(
                    step_workers.__name__, who, folder, model, options.device, precision, options.threads
                )
            )
            stack.callback(worker.kill)
            return worker

        exports = [start("export", model, "") for model in models]
        workers = [start(who, model, precision) for model, precision, who in cases]
        for export in exports:
            export.wait()
        are_ready = [step_workers.answer(worker) for worker in workers]
        for (model, precision, _), worker, is_ready in zip(cases, workers, are_ready, strict=True):
            if is_ready:
                print(file=worker.stdin, flush=True)
            figures = json.loads(step_workers.answer(worker) or "{}")
            worker.kill()
            results.setdefault(f"{model} {precision}", {}).update(figures)
            print(model, precision, json.dumps(figures), file=sys.stderr, flush=True)
    return results


def speed_up(figures: Figures) -> float:
    return min(figures[peer]["ms"] for peer in ("eager", "compiled") if peer in figures) / figures["ours"]["ms"]


def _is_held_out(case: str) -> bool:
    return MODELS[case.split()[0]].is_held_out


def misses(results: Results, device: str) -> list[str]:
    mean, worst = _SPEED_TARGETS[device]
    found = [f"not {mean} times as fast in the geometric mean"] * (
        geometric_mean(map(speed_up, results.values())) < mean
    )
    for case, figures in results.items():
        ours, eager, tolerance = figures["ours"], figures["eager"], _LOSS_TOLERANCE[case.split()[1]]
        failed = {
            "the losses differ from PyTorch's": not np.allclose(ours["losses"], eager["losses"], rtol=tolerance),
            f"not {worst} times as fast": speed_up(figures) < worst,
            f"over {_MEMORY_LIMIT} times eager's memory": ours["bytes"] > _MEMORY_LIMIT * eager["bytes"],
            **{
                f"over {limit:g} s to the first step": figures[who]["first_step_seconds"] > limit
                for who, limit in _START_LIMITS.items()
                if who in figures
            },
        }
        found += [f"{case}: {text}" for text, happened in failed.items() if happened]
    return found


def rows(results: Results) -> list[dict[str, str]]:
    def row(case: str, figures: Figures) -> dict[str, str]:
        return {
            "model": case,
            "held out": "yes" if _is_held_out(case) else "no",
            **{f"{who} ms": f"{figures[who]['ms']:.3g}" for who in ("ours", "eager", "compiled") if who in figures},
            "speed-up": f"{speed_up(figures):.2f}",
            **{f"{who} MiB": f"{figures[who]['bytes'] / 2**20:.0f}" for who in ("ours", "eager")},
            "first step s": f"{figures['ours']['first_step_seconds']:.1f}",
            **({"with a warm cache s": f"{figures['warm']['first_step_seconds']:.1f}"} if "warm" in figures else {}),
        }

    return [row(*each) for each in results.items()]


def summary(results: Results) -> list[str]:
    lines = []
    for label, kept in (("all", (False, True)), ("tuned on", (False,)), ("held out", (True,))):
        if found := [speed_up(figures) for case, figures in results.items() if _is_held_out(case) in kept]:
            lines.append(f"{label} ({len(found)}): geometric mean {geometric_mean(found):.2f}, worst {min(found):.2f}")
    return lines


def draw(table: list[dict[str, str]], path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "steps"})
    figure, axes = plt.subplots(figsize=(7, 1 + 0.22 * len(table)), layout="constrained")
    table = sorted(table, key=lambda row: float(row["speed-up"]))
    for answer, label, colour in (("no", "tuned on", "#1f6fb2"), ("yes", "held out", "#e08a2e")):
        bars = {place: float(row["speed-up"]) for place, row in enumerate(table) if row["held out"] == answer}
        axes.bar_label(axes.barh(list(bars), list(bars.values()), label=label, color=colour), padding=3, fontsize=8)
    axes.set_yticks(range(len(table)), [row["model"].split()[0] for row in table])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("times as fast as the better of PyTorch eager and torch.compile")
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=list(_LOSS_TOLERANCE))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--exports", help="a folder in which the exported models are kept for later runs")
    parser.add_argument("--at-once", type=int, help="how many models to prepare together (default: as memory allows)")
    parser.add_argument("--csv", help="a file for the table")
    parser.add_argument("--chart", help="a file for the chart")
    options = parser.parse_args()
    options.precisions = options.precisions or ["bfloat16" if options.device == "cuda" else "float32"]
    at_once, results = (
        options.at_once or max((11 if options.device == "cuda" else 2) // len(options.precisions), 1),
        Results(),
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(ORT_DISABLE_TELEMETRY="1", ORT_OPS_CACHE=scratch)
        (folder := Path(options.exports or scratch)).mkdir(parents=True, exist_ok=True)
        for first in range(0, len(options.models), at_once):
            results |= _measure_wave(options, folder, options.models[first : first + at_once])
    failed = [f"{case}: it did not run" for case, figures in results.items() if not {"ours", "eager"} <= figures.keys()]
    results = {case: figures for case, figures in results.items() if {"ours", "eager"} <= figures.keys()}
    table = io.StringIO()
    writer = csv.DictWriter(
        table, list(dict.fromkeys(key for row in rows(results) for key in row)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(rows(results))
    missed = failed + misses(results, options.device)
    print(table.getvalue(), *summary(results), *missed, sep="\n")
    if options.csv:
        Path(options.csv).write_text(table.getvalue())
    if options.chart:
        draw(rows(results), options.chart)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
