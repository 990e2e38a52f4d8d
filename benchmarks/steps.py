"""Times whole training steps, ours through `Trainer.step` and PyTorch's, and exits with 1 if a target is missed.

python -m benchmarks.steps --device cuda --chart steps.svg
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from ctypes import byref, c_size_t
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ort_ops.runtime import cuda_driver as driver

MODELS = ("encoder", "gpt2", "resnet18", "mlp")
Figures = dict[str, dict[str, Any]]  # by contender
Results = dict[str, Figures]  # by "<model> <precision>"
_LOSS_TOLERANCE = {"float32": 0.01, "tf32": 0.02, "bfloat16": 0.05}
_MEMORY_LIMIT, _START_LIMIT = 1.2, 5.0


def _worker(*arguments: object) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "benchmarks.step_workers", *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _answer(worker: subprocess.Popen[str]) -> str:
    for line in worker.stdout or ():
        if line.startswith("@"):
            return line[1:]
    raise SystemExit(f"This failed: {worker.args!r}")


def _free_gpu_bytes(gpu: driver.Gpu) -> int:
    free, total = c_size_t(), c_size_t()
    gpu.enter()
    driver.call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value


def _take_turn(worker: subprocess.Popen[str], gpu: driver.Gpu | None) -> dict[str, Any]:
    print(file=worker.stdin, flush=True)
    figures = json.loads(_answer(worker))
    before = _free_gpu_bytes(gpu) if gpu else 0
    worker.communicate()
    return {**figures, "process_bytes": _free_gpu_bytes(gpu) - before} if gpu else figures


def measure(options: argparse.Namespace, folder: Path) -> Results:
    """All contenders prepare at once. Then each is timed while the others wait."""
    gpu = driver.Gpu(0) if options.device == "cuda" else None
    cases = list(product(options.models, options.precisions, ["ours", "eager", *["compiled"] * bool(gpu)]))
    results: Results = {}
    with ExitStack() as stack:

        def start(who: str, model: str, precision: str) -> subprocess.Popen[str]:
            worker = stack.enter_context(_worker(who, folder, model, options.device, precision, options.threads))
            stack.callback(worker.kill)
            return worker

        exports = [start("export", model, "") for model in options.models]
        workers = [start(who, model, precision) for model, precision, who in cases]
        if any(export.wait() for export in exports):
            raise SystemExit("A model could not be exported.")
        for worker in workers:
            _answer(worker)
        for (model, precision, who), worker in zip(cases, workers, strict=True):
            results.setdefault(f"{model} {precision}", {})[who] = _take_turn(worker, gpu)
            print(model, precision, who, results[f"{model} {precision}"][who], file=sys.stderr)
    return results


def misses(case: str, figures: Figures) -> list[str]:
    (model, precision), ours, eager = case.split(), figures["ours"], figures["eager"]
    needed = 2 if "compiled" in figures and model in ("encoder", "mlp") else 1
    failed = {
        "the losses differ from PyTorch's": not np.allclose(
            ours["losses"], eager["losses"], rtol=_LOSS_TOLERANCE[precision]
        ),
        f"not {needed} times as fast as eager": eager["ms"] / ours["ms"] < needed,
        f"over {_MEMORY_LIMIT} times eager's memory": ours["bytes"] > _MEMORY_LIMIT * eager["bytes"],
        f"over {_START_LIMIT:g} s to the first step": model == "encoder" and ours["first_step_seconds"] > _START_LIMIT,
    }
    return [f"{case}: {text}" for text, happened in failed.items() if happened]


def table(results: Results) -> str:
    peers = [who for who in next(iter(results.values())) if who != "ours"]
    head = ["", "ours, ms", *(f"{who}, ms" for who in peers), "ours, MiB", "eager, MiB", "our first step, s"]
    lines = [head, ["---"] * len(head)]
    for case, figures in results.items():
        ours = figures["ours"]
        times = [f"{figures[who]['ms']:.3g} ({figures[who]['ms'] / ours['ms']:.2f}x)" for who in peers]
        memory = [f"{figures[who]['bytes'] / 2**20:.0f}" for who in ("ours", "eager")]
        lines.append([case, f"{ours['ms']:.3g}", *times, *memory, f"{ours['first_step_seconds']:.1f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def draw(results: Results, path: str) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "steps"})
    figure, axes = plt.subplots(figsize=(7, 0.8 + 0.62 * len(results)), layout="constrained")
    styles = {"ours": ("ort-ops", "#1f6fb2"), "compiled": ("torch.compile", "#e08a2e"), "eager": ("eager", "#a0a0a0")}
    for place, who in enumerate(who for who in styles if who in next(iter(results.values()))):
        shares = [figures[who]["ms"] / figures["eager"]["ms"] for figures in results.values()]
        label, colour = styles[who]
        bars = axes.barh(np.arange(len(results)) + 0.27 * (place - 1), shares, 0.25, label=label, color=colour)
        axes.bar_label(bars, [f"{figures[who]['ms']:.3g} ms" for figures in results.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xlabel("time of a step, as a share of PyTorch eager's (shorter is better)")
    axes.margins(x=0.12, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--precisions", nargs="+", choices=list(_LOSS_TOLERANCE))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--exports", help="a folder in which the exported models are kept for later runs")
    parser.add_argument("--json", help="a file for all figures")
    parser.add_argument("--chart", help="a file for the chart")
    options = parser.parse_args()
    options.precisions = options.precisions or (["tf32", "bfloat16"] if options.device == "cuda" else ["float32"])
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.exports or scratch)
        folder.mkdir(parents=True, exist_ok=True)
        results = measure(options, folder)
    missed = [miss for case, figures in results.items() for miss in misses(case, figures)]
    print(table(results), *missed, sep="\n")
    if options.json:
        Path(options.json).write_text(json.dumps(results, indent=1))
    if options.chart:
        draw(results, options.chart)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
