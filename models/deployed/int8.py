"""PaddleOCR's classifier of upside-down text, quantised to 8 bits, wins back its accuracy."""

from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization

import ort_ops
from models.deployed import files, lettering

SCORE, ROWS = "accuracy", 1280


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self._batches = iter([{"x": images}])

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._batches, None)


def write(folder: Path, rows: int) -> None:
    files.fetch("orientation", folder / "float.onnx")
    random = np.random.default_rng(0)
    for name, count in (("train", rows), ("test", rows // 2)):
        words = np.reshape(lettering.words(2 * count, name == "test"), (count, 2))
        x = np.stack([lettering.line(" ".join(pair), random.choice(lettering.ORDINARY), 192, random) for pair in words])
        x[1::2] = x[1::2, :, ::-1, ::-1]
        np.savez(folder / f"{name}.npz", x=x, target=np.arange(count) % 2)
    prepared = folder / "model.onnx"
    onnx.save(onnx.version_converter.convert_version(onnx.load(folder / "float.onnx"), 13), prepared)
    quantization.quant_pre_process(prepared, prepared, skip_symbolic_shape=True)
    calibration = _Calibration(np.load(folder / "train.npz")["x"][:64])
    symmetric = {"ActivationSymmetric": True}  # as TensorRT and many NPUs need
    quantization.quantize_static(prepared, prepared, calibration, extra_options=symmetric)


def train(folder: Path, backend: str) -> None:
    trainer = ort_ops.Trainer(folder / "model.onnx", backend, loss="cross_entropy", qat=True, lr=1e-4)
    trainer.fit(folder / "train.npz", batch_size=16)
    trainer.export(folder / "tuned.onnx")


def score(model: Path, folder: Path) -> float:
    session, test = files.plain_session(model), np.load(folder / "test.npz")
    return float(np.mean([session.run(None, {"x": x[None]})[0].argmax() for x in test["x"]] == test["target"]))


def peers(folder: Path) -> dict[str, float]:
    return {"the float model": score(folder / "float.onnx", folder)}
