"""Trains one of the models, and scores the exported file in plain ONNX Runtime."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import ort_ops
from models import breast_cancer, diabetes, digits, minilm
from models.deployed import report as deployed
from models.pronunciation import report
from models.task import Task

TASKS: dict[str, Callable[[], Task]] = {
    "diabetes": diabetes.task,
    "breast_cancer": breast_cancer.task,
    "digits": digits.task,
    "minilm": minilm.task,
    "minilm_lora": partial(minilm.task, lora=True),
}


def plain_predictions(trainer: ort_ops.Trainer, task: Task) -> np.ndarray:
    session = ort.InferenceSession(trainer.export().SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, task.test_inputs)[0]


def write(task: Task, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(task.model, folder / "model.onnx")
    for name, arrays in (("train", task.train), ("test", task.test)):
        np.savez(folder / f"{name}.npz", allow_pickle=False, **arrays)
    print(f"Wrote model.onnx, train.npz and test.npz to {folder}.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("name", choices=[*TASKS, "pronunciation", *deployed.NAMES])
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--pytorch", action="store_true", help="train it in PyTorch too, and compare")
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="only write the files that `ort-ops train` takes")
    arguments = parser.parse_args()
    if arguments.name == "pronunciation":  # its data is ragged, and its score takes a search
        return report.write(arguments.write) if arguments.write else report.run(arguments.backend, arguments.pytorch)
    if (name := arguments.name) in deployed.NAMES:
        return deployed.write(name, arguments.write) if arguments.write else deployed.run(name, arguments.backend)
    task = TASKS[arguments.name]()
    if arguments.write:
        write(task, arguments.write)
        return

    trainer = ort_ops.Trainer(task.model, arguments.backend, **task.options)
    start = trainer.weights()
    history = trainer.fit(task.batches, task.epochs)
    scores = {f"ort-ops ({trainer.backend})": task.score(plain_predictions(trainer, task), task.test["target"])}
    if arguments.pytorch:
        from models import pytorch

        twin = pytorch.twin(arguments.name, task, start)
        gaps = np.abs(np.subtract(history.step_losses, twin.train(task)))
        print(f"Largest gap to PyTorch's loss: {gaps[:50].max():.1e} in 50 steps, {gaps.max():.1e} in all {len(gaps)}")
        scores["PyTorch"] = task.score(twin.predict(task.test_inputs), task.test["target"])
    scores |= {name: baseline() for name, baseline in task.baselines.items()}
    print(f"Held-out {task.score.__name__.replace('_', ' ')}, on {len(task.test['target'])} rows:")
    for name, score in scores.items():
        print(f"  {score:.4g}  {name}")


if __name__ == "__main__":
    main()
