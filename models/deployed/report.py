"""Runs one of the jobs, and prints its held-out scores."""

import importlib
import tempfile
from pathlib import Path

NAMES = ("folder", "font", "masks", "voice", "int8")


def write(name: str, folder: Path) -> None:
    job = importlib.import_module(f"models.deployed.{name}")
    folder.mkdir(parents=True, exist_ok=True)
    job.write(folder, job.ROWS)


def run(name: str, backend: str) -> None:
    job = importlib.import_module(f"models.deployed.{name}")
    with tempfile.TemporaryDirectory() as scratch:
        write(name, folder := Path(scratch))
        job.train(folder, backend)
        before = next(path for each in ("untrained.onnx", "model.onnx") if (path := folder / each).exists())
        scores = {"before": job.score(before, folder), "after": job.score(folder / "tuned.onnx", folder)}
        scores |= job.peers(folder) if hasattr(job, "peers") else {}
    print(f"Held-out {job.SCORE}:")
    for label, score in scores.items():
        print(f"  {score:.3f}  {label}")
