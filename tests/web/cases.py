"""Models, options and batches that every runtime must train alike."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np

import ort_ops
from ort_ops import optim
from tests import helpers
from tests.helpers import normal


@dataclass
class Case:
    model: object
    batches: list
    options: dict = field(default_factory=dict)

    def file(self):
        return ort_ops.training_model(self.model, runtime="web", **self.options)

    def trainer(self, backend="cpu"):
        return helpers.trainer(self.model, backend, **self.options)


class Lion(optim.Transform):
    def init(self, weight):
        return {"mean": weight * 0}

    def update(self, gradient, state):
        return optim.sign(optim.lerp(gradient, state["mean"], 0.9)), {"mean": optim.lerp(gradient, state["mean"], 0.99)}


def convolution(x, name, before, after, size=3, **attributes):
    weight = normal(after, before, size, size, seed=len(name) + after) / (before * size * size) ** 0.5
    return x.builder.Conv(x, x.builder.weight(name, weight), **{"pads": [size // 2] * 4, **attributes})


def batch_norm(x, name, channels):
    starts = {"scale": 1 + normal(channels, seed=1) / 9, "shift": normal(channels, seed=2) / 9}
    starts |= {"mean": np.zeros(channels, np.float32), "var": np.ones(channels, np.float32)}
    return x.builder.BatchNormalization(x, *(x.builder.weight(f"{name}.{k}", v) for k, v in starts.items()))


def cnn():
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["n", 1, 12, 12])
    for name, before, after in (("first", 1, 16), ("second", 16, 8)):
        x = convolution(x, name, before, after) + g.weight(f"{name}.bias", normal(after, 1, 1) / 9)
        x = g.MaxPool(g.Relu(x), kernel_shape=[2, 2], strides=[2, 2])
    return g.model(logits=g.Flatten(x) @ g.weight("head", normal(72, 4) / 9))


def residual():
    """Wide enough for each form of a wide convolution."""
    g = ort_ops.Builder()
    x = g.Relu(batch_norm(convolution(g.input("x", "float32", ["n", 3, 14, 14]), "stem", 3, 64), "stem.norm", 64))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    x = g.Relu(x + batch_norm(convolution(x, "tiled", 64, 64), "tiled.norm", 64))
    x = convolution(g.Relu(convolution(x, "strided", 64, 64, strides=[2, 2])), "pointwise", 64, 64, 1)
    return g.model(logits=g.Flatten(g.GlobalAveragePool(x)) @ g.weight("head", normal(64, 4) / 8))


def attention():
    g = ort_ops.Builder()
    hidden = g.weight("table", normal(11, 8))[g.input("x", "int64", ["n", "length"])]
    q, k, v = (hidden @ g.weight(name, normal(8, 8, seed=seed) / 3) for seed, name in enumerate("qkv"))
    mixed = g.Dropout(g.Softmax(q @ k.transpose(0, 2, 1) * 8**-0.5), np.float32(0.1)) @ v
    hidden = g.LayerNormalization(hidden + mixed, g.weight("scale", np.ones(8, np.float32)))
    return g.model(logits=hidden @ g.weight("head", normal(8, 11) / 3))


def recurrent():
    g = ort_ops.Builder()
    x, w, r = g.input("x", "float32", ["n", 5, 3]), normal(1, 16, 3) / 2, normal(1, 16, 4) / 2
    last = g.node("LSTM", [x.transpose(1, 0, 2), g.weight("w", w), g.weight("r", r)], {"hidden_size": 4}, 2).outputs[1]
    return g.model(y=last[0] @ g.weight("head", normal(4, 1)))


def ragged():
    g = ort_ops.Builder()
    pooled = ort_ops.ops.sequence_pool(
        g.input("x", "float32", ["rows", 3]) @ g.weight("w", normal(3, 2)),
        g.input("x.offsets.0", "int64", ["bounds"]),
        mode="mean",
    )
    return g.model(y=pooled)


def _images(channels, side):
    return [{"x": normal(4, channels, side, side, seed=i), "target": (np.arange(4) + i) % 4} for i in range(5)]


def _parts(data, size=10):
    return [{name: rows[at : at + size] for name, rows in data.items()} for at in range(0, len(data["x"]), size)]


@cache
def cases():
    classes, values = _parts(helpers.classification(47)), _parts(helpers.regression(47))
    tokens = [helpers.tokens(4, 3 + seed, seed) for seed in range(3)]
    series = [{"x": normal(4, 5, 3), "target": normal(4, 1)}]
    sequences = [{"x": normal(7, 3), "x.offsets.0": np.array([0, 2, 2, 7]), "target": normal(3, 2)}]
    classifying = {"loss": "cross_entropy", "lr": 0.01}
    scheduled = optim.chain(optim.ClipByGlobalNorm(0.5), optim.Cosine(60, warmup=5), optim.Adam(weight_decay=0.1))
    momentum = optim.SGD(momentum=0.9, nesterov=True, weight_decay=0.01)
    return {
        "network": Case(helpers.network(), classes, classifying),
        "scheduled": Case(helpers.network(), classes, {**classifying, "optimizer": scheduled}),
        "accumulated": Case(
            helpers.network(), classes, {**classifying, "optimizer": optim.chain(optim.Accumulate(3), "adamw")}
        ),
        "lion": Case(helpers.linear(), values, {"loss": "smooth_l1", "optimizer": Lion(), "lr": 0.01}),
        "float64": Case(helpers.linear(dtype="float64"), values, {"loss": "mse", "optimizer": momentum, "lr": 0.01}),
        "cnn": Case(cnn(), _images(1, 12), {"loss": "cross_entropy"}),
        "residual": Case(residual(), _images(3, 14), {"loss": "cross_entropy", "optimizer": "sgd", "lr": 0.003}),
        "attention": Case(attention(), tokens, classifying),
        "adapters": Case(helpers.stack(2), tokens, {**classifying, "lora": "*.up"}),
        "recurrent": Case(recurrent(), series, {"loss": "mse", "lr": 0.01}),
        "ragged": Case(ragged(), sequences, {"loss": "mse", "lr": 0.01}),
    }


def losses_of(trainer, batches, count=50, first=0):
    return [float(trainer.step(batches[index % len(batches)])) for index in range(first, first + count)]
