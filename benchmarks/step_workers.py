"""One contender of the training-step benchmark, in a process of its own.

It does what is slow to prepare, says so, and waits for its turn. Then it reports its figures as a line of JSON.
"""

import fcntl
import importlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

RATE, BATCHES, WARM_UP, ROUNDS, ROUND_SECONDS = 1e-4, 4, 8, 5, 0.2


@dataclass
class Contender:
    step: Callable[[], Any]  # trains on the next batch; `float` of the result waits for it
    tensor_bytes: int = 0  # the most that it has held on the GPU
    first_step_seconds: float = 0.0
    losses: tuple[float, ...] = ()

    def warm_up(self, started: float) -> "Contender":
        first = float(self.step())
        self.first_step_seconds = time.perf_counter() - started
        self.losses = (first, *(float(self.step()) for _ in range(WARM_UP - 1)))
        return self

    def milliseconds(self, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            loss = self.step()
        float(loss)
        return (time.perf_counter() - start) / count * 1e3


def export(folder: Path, model: str, device: str) -> None:
    from benchmarks.architectures import MODELS

    if not (path := folder / f"{model}.onnx").exists():
        MODELS[model].export(path)
    for index, batch in enumerate(MODELS[model].batches(device, BATCHES)):
        np.savez(folder / f"{model}-{index}.npz", **{name: tensor.numpy() for name, tensor in batch.items()})


def ours(folder: Path, model: str, device: str, precision: str, threads: int) -> Contender:
    import ort_ops

    batches = cycle([dict(np.load(folder / f"{model}-{index}.npz")) for index in range(BATCHES)])
    started = time.perf_counter()
    options: dict[str, Any] = {"loss": "cross_entropy", "optimizer": "adamw", "lr": RATE, "precision": precision}
    trainer: Any = ort_ops.Trainer(folder / f"{model}.onnx", device, threads=threads, **options)
    contender = Contender(lambda: trainer.step(next(batches))).warm_up(started)
    contender.tensor_bytes = trainer._stepper.state.size if device == "cuda" else 0
    return contender


def pytorch(model: str, device: str, precision: str, threads: int, compiled: bool) -> Contender:
    import torch

    from benchmarks.architectures import MODELS

    torch.set_num_threads(threads)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "float32"
    torch.backends.cudnn.benchmark = True
    module, on_gpu = MODELS[model].module(), device == "cuda"
    half = getattr(torch, precision) if precision.endswith("16") else None

    def loss_of(*batch: Any) -> Any:
        *inputs, target = batch
        with torch.autocast(device, half, enabled=half is not None):
            logits = module(*(x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs))
            return torch.nn.functional.cross_entropy(logits.flatten(0, -2), target.flatten())

    made = MODELS[model].batches(device, BATCHES)
    batches = cycle([[x.pin_memory() if on_gpu else x for x in batch.values()] for batch in made])
    started = time.perf_counter()
    module.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(module.parameters(), RATE, fused=True)
    forward = torch.compile(loss_of, mode="reduce-overhead") if compiled else loss_of

    def step() -> Any:
        optimizer.zero_grad()
        loss = forward(*(x.to(device, non_blocking=True) for x in next(batches)))
        loss.backward()
        optimizer.step()
        return loss.detach()

    contender = Contender(step).warm_up(started)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # cuDNN's search for algorithms takes much memory, once
        contender.milliseconds(1)
        contender.tensor_bytes = torch.cuda.max_memory_reserved() if compiled else torch.cuda.max_memory_allocated()
        torch.cuda.empty_cache()
    return contender


def resident_bytes(field: str) -> int:
    """VmRSS is the present size, and VmHWM the peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def figures(contender: Contender, imported: int, is_timed: bool = True) -> dict[str, Any]:
    count = max(2, round(ROUND_SECONDS * 1e3 / contender.milliseconds(2))) if is_timed else 1
    times = [contender.milliseconds(count) for _ in range(ROUNDS if is_timed else 1)]
    return {
        "ms": statistics.median(times),
        "spread": max(times) / min(times) - 1,
        "bytes": contender.tensor_bytes or resident_bytes("VmHWM") - imported,
        "first_step_seconds": contender.first_step_seconds,
        "losses": contender.losses,
    }


def start(module: str, *arguments: object) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def answer(worker: subprocess.Popen[str]) -> str:
    """Empty if the worker has failed."""
    return next((line[1:] for line in worker.stdout or () if line.startswith("@")), "")


def wait_for_turn() -> None:
    print("@ready", flush=True)
    sys.stdin.readline()


def main(who: str, folder: str, model: str, device: str, precision: str, threads: str) -> None:
    """`who` is export, ours, pytorch, or warm: ours again, with the kernels that that compiled."""
    if who == "export":
        return export(Path(folder), model, device)
    importlib.import_module("benchmarks.architectures" if who == "pytorch" else "ort_ops")
    imported, settings = resident_bytes("VmRSS"), (model, device, precision, int(threads))
    if who != "pytorch":
        os.environ["ORT_OPS_CACHE"] = f"{os.environ['ORT_OPS_CACHE']}/{model}-{precision}"
        wait_for_turn()
        found = {who: figures(ours(Path(folder), *settings), imported, is_timed=who == "ours")}
    elif device == "cpu":
        wait_for_turn()
        found = {"eager": figures(pytorch(*settings, compiled=False), imported)}
    else:
        with Path(folder, "lock").open("w") as lock:  # cuDNN times its algorithms now, and remembers them
            fcntl.flock(lock, fcntl.LOCK_EX)
            peers = {"eager": pytorch(*settings, compiled=False)}
        peers["compiled"] = pytorch(*settings, compiled=True)
        wait_for_turn()
        found = {name: figures(peer, imported) for name, peer in peers.items()}
    print("@" + json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
