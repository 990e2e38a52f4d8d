"""A convolutional network with BatchNorm that reads handwritten digits.

Data: Alpaydin and Kaynak, Optical Recognition of Handwritten Digits, as scikit-learn ships it.
"""

from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits

import ort_ops
from models.task import Task, hold_out, uniform

CHANNELS = (1, 16, 32)


def task() -> Task:
    digits = load_digits()
    train, test = hold_out(digits.images[:, None], digits.target.astype(np.int64))
    random, g = np.random.RandomState(0), ort_ops.Builder()

    x = g.input("x", "float32", ["images", 1, 8, 8]) / 16
    for block, (before, after) in enumerate(pairwise(CHANNELS)):
        x = g.Conv(x, g.weight(f"conv{block}.weight", uniform(random, before * 9, after, before, 3, 3)), pads=[1] * 4)
        ones, zeros = np.ones(after, np.float32), np.zeros(after, np.float32)
        starts = {"weight": ones, "bias": zeros, "running_mean": zeros, "running_var": ones}
        x = g.BatchNormalization(x, *(g.weight(f"norm{block}.{role}", start) for role, start in starts.items()))
        x = g.MaxPool(g.Relu(x), kernel_shape=[2, 2], strides=[2, 2])
    width = CHANNELS[-1] * 4
    weight, bias = uniform(random, width, width, 10), uniform(random, width, 10)
    model = g.model(logits=g.Gemm(g.Flatten(x), g.weight("out.weight", weight), g.weight("out.bias", bias)))

    options = {"loss": "cross_entropy", "optimizer": ort_ops.optim.SGD(0.02, momentum=0.9)}
    return Task(model, train, test, options, 6)
