"""ResNet-18, exported for one image at a time, learns a folder of handwritten digits. Its export takes PyTorch.

The digits are the UCI set of Alpaydin and Kaynak, which comes with scikit-learn.
"""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import ort_ops
from models.deployed import files

SCORE, ROWS, _SIDE = "accuracy", 1200, 64
_NAMES = "zero one two three four five six seven eight nine".split()


def write(folder: Path, rows: int) -> None:
    import torch

    from models.deployed import resnet

    example, path = torch.zeros(1, 3, _SIDE, _SIDE), folder / "model.onnx"
    torch.onnx.export(resnet.pretrained(), (example,), path, input_names=["x"], external_data=False, verbose=False)
    digits = load_digits()
    for name, chosen in (("photos", range(rows)), ("test", range(-rows * 2 // 5, 0))):
        for row in chosen:
            (subfolder := folder / name / _NAMES[digits.target[row]]).mkdir(parents=True, exist_ok=True)
            image = Image.fromarray((255 - digits.images[row] * 15).astype(np.uint8)).resize((96, 96))
            image.save(subfolder / f"{abs(row)}.{('jpg', 'png', 'webp')[row % 3]}")


def _tilted(image: Image.Image, random: np.random.Generator) -> Image.Image:
    """A digit must not be mirrored, as the default would."""
    return image.rotate(random.uniform(-10, 10), Image.Resampling.BILINEAR, fillcolor="white")


def train(folder: Path, backend: str) -> None:
    model = ort_ops.add_head(folder / "model.onnx", 10, replace=True)
    trainer = ort_ops.Trainer(model, backend, loss="cross_entropy", lr=1e-4)
    trainer.export(folder / "untrained.onnx")
    trainer.fit(ort_ops.ImageFolder(folder / "photos", augment=_tilted), epochs=3, metrics="accuracy")
    trainer.export(folder / "tuned.onnx")


def _images(folder: Path, random: np.random.Generator | None = None) -> tuple[np.ndarray, np.ndarray]:
    paths = sorted(folder.glob("*/*"))
    images = (Image.open(path).convert("RGB") for path in paths)
    sized = [
        (_tilted(each, random) if random else each).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR) for each in images
    ]
    x = (np.array(sized) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return x.transpose(0, 3, 1, 2).astype(np.float32), np.array(
        [sorted(_NAMES).index(path.parent.name) for path in paths]
    )


def score(model: Path, folder: Path) -> float:
    session, (images, labels) = files.plain_session(model), _images(folder / "test")
    return float(np.mean([session.run(None, {"x": x[None]})[0].argmax() for x in images] == labels))


def peers(folder: Path) -> dict[str, float]:
    import torch

    from models.deployed import resnet

    torch.manual_seed(0)
    network, random = resnet.pretrained(), np.random.default_rng(0)
    network[-1] = torch.nn.Linear(512, 10)
    optimiser = torch.optim.Adam(network.parameters(), 1e-4)
    for _ in range(3):
        x, labels = map(torch.from_numpy, _images(folder / "photos", random))
        for rows in torch.randperm(len(x)).split(32):
            optimiser.zero_grad()
            torch.nn.functional.cross_entropy(network(x[rows]), labels[rows]).backward()
            optimiser.step()
    x, labels = map(torch.from_numpy, _images(folder / "test"))
    with torch.no_grad():
        return {"PyTorch, trained alike": float((network(x).argmax(1) == labels).float().mean())}
