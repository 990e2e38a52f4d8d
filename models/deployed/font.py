"""PP-OCRv4's text recogniser learns to read Fraktur."""

from itertools import groupby
from pathlib import Path

import numpy as np

import ort_ops
from models.deployed import files, lettering

SCORE, ROWS = "share of words read rightly", 640
_BOLD_FRAKTUR = {ord("a") + letter: 0x1D586 + letter for letter in range(26)}


def _alphabet(model: Path) -> list[str]:
    return ["", *files.plain_session(model).get_modelmeta().custom_metadata_map["character"].splitlines(), " "]


def write(folder: Path, rows: int) -> None:
    files.fetch("recogniser", folder / "model.onnx")
    alphabet, random = _alphabet(folder / "model.onnx"), np.random.default_rng(0)
    for name, count in (("train", rows), ("test", rows // 2)):
        words = lettering.words(count, name == "test")
        x = [lettering.line(word.translate(_BOLD_FRAKTUR), "STIXGeneralBol", 160, random) for word in words]
        target = [[*map(alphabet.index, word), *[-100] * (7 - len(word))] for word in words]
        np.savez(folder / f"{name}.npz", x=x, target=target)


def train(folder: Path, backend: str) -> None:
    trainer = ort_ops.Trainer(folder / "model.onnx", backend, loss="ctc", lr=1e-4, batch_norm="frozen")
    trainer.fit(folder / "train.npz", batch_size=8)
    trainer.export(folder / "tuned.onnx")


def score(model: Path, folder: Path) -> float:
    session, test = files.plain_session(model), np.load(folder / "test.npz")
    paths = (session.run(None, {"x": image[None]})[0][0].argmax(1) for image in test["x"])
    read = ([label for label, _ in groupby(path) if label] for path in paths)
    return float(np.mean([found == list(row[row >= 0]) for found, row in zip(read, test["target"], strict=True)]))
