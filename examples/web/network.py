"""The page's two step files: a pretrained ResNet-18 with a new head, of which the head trains, or everything."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import safetensors.numpy
from huggingface_hub import hf_hub_download

import ort_ops

REPOSITORY = "timm/resnet18.a1_in1k"  # by Ross Wightman, Hugo Touvron and Hervé Jégou; Apache-2.0
SIDE, MOST_CLASSES = 128, 10  # as in settings.js
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)[..., None, None]
HEAD_GAIN = 10.0  # the new head must learn faster than the layers below it


def classifier(weights: dict[str, np.ndarray]) -> onnx.ModelProto:
    """From RGB images between 0 and 1 to a score for each class."""
    g = ort_ops.Builder()

    def layer(x: Any, convolution: str, norm: str, stride: int = 1) -> Any:
        filters = weights[f"{convolution}.weight"]
        x = g.Conv(
            x, g.weight(f"{convolution}.weight", filters), strides=[stride] * 2, pads=[filters.shape[2] // 2] * 4
        )
        names = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return g.BatchNormalization(x, *(g.weight(name, weights[name]) for name in names))

    x = (g.input("image", "float32", ["n", 3, SIDE, SIDE]) - MEAN) / DEVIATION
    x = g.MaxPool(g.Relu(layer(x, "conv1", "bn1", 2)), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = layer(g.Relu(layer(x, f"{block}.conv1", f"{block}.bn1", 1 + halves)), f"{block}.conv2", f"{block}.bn2")
        x = g.Relu(y + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x))
    head = g.weight("head", np.zeros((512, MOST_CLASSES), np.float32))
    return g.model(logits=g.Flatten(g.GlobalAveragePool(x)) @ head * HEAD_GAIN)


def write_steps(folder: Path) -> None:
    model = classifier(safetensors.numpy.load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    # A few images give poor batch statistics, so the pretrained ones stay.
    shared: dict[str, Any] = {"runtime": "web", "loss": "cross_entropy", "batch_norm": "frozen"}
    ort_ops.training_model(model, path=folder / "head.onnx", trainable="head", lr=1e-3, **shared)
    ort_ops.training_model(model, path=folder / "all.onnx", trainable=["head", "*.weight", "*.bias"], lr=1e-4, **shared)
