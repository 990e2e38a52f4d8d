"""A training step in JavaScript, against the Python Trainer and TensorFlow.js.

    python -m benchmarks.web NODE_MODULES [--threads 2]

That folder holds ort-ops, onnxruntime-node, onnxruntime-web, @tensorflow/tfjs and @tensorflow/tfjs-backend-wasm, and
may hold @tensorflow/tfjs-node. The contenders take turns, so that a busy moment hits all alike.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import torch
from torch import nn

import ort_ops
from benchmarks.architectures import MODELS
from benchmarks.architectures.case import Case

RATE, ROUNDS, ROUND_SECONDS = 1e-4, 7, 1.0
PYTHON, NODE, WASM = "ort-ops, Python", "ort-ops, Node", "ort-ops, WebAssembly"
TENSORFLOW = [f"TensorFlow.js, {backend}" for backend in ("cpu", "wasm", "Node")]
# The model, the batch, who runs it in JavaScript, and which one may take how many times the best of which others.
CASES = [
    ("cnn", (32, 1, 28, 28), [NODE, WASM, *TENSORFLOW], (WASM, 1, TENSORFLOW)),
    ("resnet18", (8, 3, 224, 224), [NODE], (NODE, 2, [PYTHON])),
    ("resnet18", (16, 3, 64, 64), [NODE], (NODE, 2, [PYTHON])),
]


def small_cnn() -> Any:
    blocks = (
        (nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)) for before, after in ((1, 16), (16, 32))
    )
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def _in_python(trainer: ort_ops.Trainer, batch: dict[str, np.ndarray]) -> float:
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < ROUND_SECONDS:
        float(trainer.step(batch))
        count += 1
    return (time.perf_counter() - start) / count * 1e3


def _in_node(worker: Any) -> float:
    print(file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def measure(folder: Path, model: str, shape: tuple[int, ...], names: list[str], threads: int) -> dict[str, float]:
    """Each contender's median time in milliseconds."""

    def images(*_: int) -> dict[str, Any]:
        return {"input": torch.randn(shape), "target": torch.randint(10, shape[:1])}

    path, options = folder / "model.onnx", dict[str, Any](loss="cross_entropy", optimizer="adamw", lr=RATE)
    Case(small_cnn if model == "cnn" else MODELS[model].build, images, {"cuda": ()}).export(path)
    batch = {name: tensor.numpy() for name, tensor in images().items()}
    ort_ops.training_model(path, runtime="web", path=folder / "step.onnx", **options)
    batch["input"].tofile(folder / "x")
    batch["target"].astype(np.int32).tofile(folder / "target")
    job = {"name": "input", "shape": shape, "rate": RATE, "seconds": ROUND_SECONDS}
    (folder / "job.json").write_text(json.dumps(job))
    trainer = ort_ops.Trainer(path, "cpu", threads=threads, **options)
    print(f"{model} {list(shape)}\n  {PYTHON}: first loss {trainer.step(batch):.6f}")
    rounds: dict[str, Callable[[], float]] = {PYTHON: lambda: _in_python(trainer, batch)}
    with ExitStack() as workers:
        for name in names:
            command = ["node", str(folder / "web_worker.mjs"), name, str(folder), str(threads)]
            worker: Any = workers.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1, text=True))
            report = json.loads(next(line for line in worker.stdout if line.startswith("{")))
            print(f"  {name}:", f"first loss {report['loss']:.6f}" if "loss" in report else report["failure"])
            if "loss" in report:
                rounds[name] = lambda worker=worker: _in_node(worker)  # type: ignore[misc]
        times = [{name: run() for name, run in rounds.items()} for _ in range(1 + ROUNDS)][1:]
    for name in rounds:
        found = sorted(each[name] for each in times)
        print(f"  {name}: {statistics.median(found):.1f} ms ({found[0]:.1f} to {found[-1]:.1f})")
    return {name: statistics.median(each[name] for each in times) for name in rounds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("node_modules", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    given, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "node_modules").symlink_to(given.node_modules.absolute())
        shutil.copy(Path(__file__).with_name("web_worker.mjs"), folder)
        for model, shape, names, (ours, most, peers) in CASES:
            times = measure(folder, model, shape, names, given.threads)
            ratio = times[ours] / min(times[peer] for peer in peers if peer in times)
            print(f"  {ours} takes {ratio:.2f} times as long as its peer, and may take {most}")
            missed |= ratio > most
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
