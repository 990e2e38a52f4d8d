"""PP-OCRv4's text detector learns to find faint words on photographs.

The photographs come with scikit-learn, under CC BY 2.0: china.jpg by danielbuechele, and flower.jpg by vultilion.
"""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_image

import ort_ops
from models.deployed import files, lettering

SCORE, ROWS, _SIDE = "intersection over union", 640, 128


def _scene(photograph: np.ndarray, word: str, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The mask is the word's core, as the detector was first taught."""
    top, left = random.integers(0, np.subtract(photograph.shape[:2], _SIDE))
    ink, core = Image.new("L", (_SIDE, _SIDE)), Image.new("L", (_SIDE, _SIDE))
    font, place = lettering.font(random.choice(lettering.ORDINARY), random.uniform(18, 26)), random.uniform(48, 80, 2)
    ImageDraw.Draw(ink).text(tuple(place), word, 255, font, "mm")
    box = ImageDraw.Draw(ink).textbbox(tuple(place), word, font, "mm")
    ImageDraw.Draw(core).rectangle((box[0] + 2, place[1] - font.size / 4, box[2] - 2, place[1] + font.size / 4), 1)
    angle, pixels = random.uniform(-30, 30), photograph[top : top + _SIDE, left : left + _SIDE].astype(np.float32)
    shade = np.asarray(ink.rotate(angle, Image.Resampling.BILINEAR))[..., None] / 255 * random.uniform(20, 45)
    pixels += shade * (1 if pixels.mean() < 128 else -1) + random.normal(0, 12, pixels.shape)
    return lettering.as_input(pixels), np.asarray(core.rotate(angle), np.float32)[None]


def write(folder: Path, rows: int) -> None:
    files.fetch("detector", folder / "model.onnx")
    random = np.random.default_rng(0)
    for name, count, source in (("train", rows, "china.jpg"), ("test", rows // 2, "flower.jpg")):
        photograph = load_sample_image(source)
        x, target = zip(
            *(_scene(photograph, word, random) for word in lettering.words(count, name == "test")), strict=True
        )
        np.savez(folder / f"{name}.npz", x=x, target=target)


def train(folder: Path, backend: str) -> None:
    trainer = ort_ops.Trainer(folder / "model.onnx", backend, loss="dice", lr=1e-4, batch_norm="frozen")
    trainer.fit(folder / "train.npz", batch_size=8)
    trainer.export(folder / "tuned.onnx")


def score(model: Path, folder: Path) -> float:
    session, test = files.plain_session(model), np.load(folder / "test.npz")
    found, wanted = np.stack([session.run(None, {"x": x[None]})[0][0] > 0.5 for x in test["x"]]), test["target"] > 0
    return float((found & wanted).sum() / (found | wanted).sum())
