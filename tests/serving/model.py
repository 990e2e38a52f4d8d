"""One model with all our operators, and its results worked out in NumPy."""

import numpy as np

import ort_ops
from ort_ops import ops

GATE = np.array([0.5, -1.5], np.float32)


def model():
    g = ort_ops.Builder()
    x, t = g.input("x", "float32", ["s", 2]), g.input("t", "float32", ["n", 2])
    rows = ops.sequence_expand(ops.elementwise_mul(x, g.weight("gate", GATE)), g.input("offsets", "int64", ["e"]), t)
    margin = ops.modified_huber_loss(rows[:, :1], g.input("labels", "int64", ["n", 1]), name="margin")
    return g.model(loss=(ops.smooth_l1_loss(rows, t) + margin).sum())


def feeds(seed=0):
    random = np.random.default_rng(seed)
    lengths = [2, 0, 1 + seed % 5]
    return {
        "x": random.normal(size=(3, 2)).astype(np.float32),
        "t": random.normal(size=(sum(lengths), 2)).astype(np.float32),
        "offsets": ort_ops.offsets(lengths),
        "labels": random.integers(0, 2, (sum(lengths), 1)),
    }


def loss_and_gradient(given, gate=GATE):
    rows = np.repeat(given["x"].astype(np.float64), np.diff(given["offsets"]), axis=0)
    diff, sign = rows * gate - given["t"], 2 * given["labels"][:, 0] - 1
    v = rows[:, 0] * gate[0] * sign
    loss = (
        np.where(abs(diff) < 1, diff**2 / 2, abs(diff) - 0.5).sum()
        + np.where(v < -1, -4 * v, np.maximum(1 - v, 0) ** 2).sum()
    )
    slopes = np.clip(diff, -1, 1)
    slopes[:, 0] += sign * -2 * (1 - np.clip(v, -1, 1))
    return loss, (slopes * rows).sum(0)


def descend(given, steps, lr):
    """Each step's loss under plain SGD, and the last weights."""
    gate, losses = GATE.astype(np.float64), []
    for _ in range(steps):
        loss, gradient = loss_and_gradient(given, gate)
        losses.append(loss)
        gate = gate - lr * gradient
    return losses, gate
