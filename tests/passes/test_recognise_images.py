"""Convolutional networks train as channels-last operators, with the loss and gradients of the graph as it was."""

from collections import Counter

import numpy as np
import pytest

import ort_ops
from tests.helpers import initializers, normal
from tests.support import assert_close, run

SAME = {"pads": [1, 1, 1, 1]}


class Net:
    def __init__(self, *shape):
        self.g, self.count = ort_ops.Builder(), 0
        self.x = self.g.input("x", "float32", shape)

    def weight(self, *shape, positive=False):
        self.count += 1
        values = normal(*shape, seed=self.count) / 2
        return self.g.weight(f"w{self.count}", abs(values) + 0.5 if positive else values)

    def conv(self, x, filters, *kernel, bias=None, **attributes):
        w = self.weight(filters, x.shape[1] // attributes.get("group", 1), *kernel)
        return self.g.Conv(x, w, bias, **attributes)

    def norm(self, x, training=1):
        vectors = [self.weight(x.shape[1], positive=index == 3) for index in range(4)]
        return self.g.node("BatchNormalization", [x, *vectors], {"training_mode": training}, 1 + 2 * training).output


def residual(training):
    n = Net("n", 3, "height", "width")
    g = n.g
    zeros = g.Expand(g.CastLike(0.0, n.x), [5])
    x = g.Relu(n.norm(n.conv(n.x, 5, 3, 3, bias=zeros, **SAME), training))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], **SAME)
    x = g.Relu(n.norm(n.conv(x, 5, 3, 3, **SAME), training) + x)
    main, shortcut = n.conv(x, 6, 3, 3, strides=[2, 2], **SAME), n.conv(x, 6, 1, 1, strides=[2, 2])
    x = g.Relu(n.norm(main, training) + n.norm(shortcut, training))
    return n, x.mean([-1, -2])


def mobile():
    n = Net("n", 6, 9, 8)
    g = n.g
    x = g.Clip(n.conv(n.x, 6, 3, 3, bias=n.weight(6), group=6, strides=[2, 2], auto_pad="SAME_UPPER"), 0.0, 6.0)
    x = x * g.Sigmoid(n.conv(g.GlobalAveragePool(x), 6, 1, 1)) * n.weight(6, 1, 1) + n.weight(4)
    x = g.Concat(x, g.Relu(n.conv(x, 2, 1, 1, bias=n.weight(2))), axis=1)
    x = g.MaxPool(x, kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)
    return n, g.Reshape(x, g.vector(g.Shape(x, end=2), -1))


def signal():
    n = Net("n", 2, "length")
    x = n.g.Relu(n.norm(n.conv(n.x, 5, 3, dilations=[2], pads=[2, 1])))
    return n, n.g.MaxPool(x, kernel_shape=[2], strides=[2])


def near_misses():
    """A norm with two readers, a sum that broadcasts, a mean over other axes, a bias of ones, and a huge window."""
    n = Net("n", 5, 16, 16)
    g = n.g
    x = n.norm(n.conv(n.x, 3, 1, 1), 0)
    x = g.Relu(x) * x + n.conv(n.x, 3, 1, 1, bias=g.Expand(1.0, [3]))
    x = n.norm(x) + g.MaxPool(x, kernel_shape=[16, 16])
    return n, (x * x).mean([1, 2])


def volumes():
    n = Net("n", 2, 2, 3, 2)
    return n, n.g.Relu(n.norm(n.conv(n.x, 3, 1, 1, 1)))


FUSED = {"Conv2d": 4, "BatchNorm": 3, "MaxPool2d": 1, "MaxPool2dGrad": 1, "Relu": 0, "Transpose": 0}
NETWORKS = {
    "residual": (lambda: residual(1), (3, 3, 10, 9), {**FUSED, "BatchStatistics": 4}),
    "frozen": (lambda: residual(0), (3, 3, 10, 9), {**FUSED, "BatchStatistics": 0}),
    "mobile": (mobile, (2, 6, 9, 8), {"Conv2d": 3, "MaxPool2d": 1, "Conv": 0}),
    "signal": (signal, (3, 2, 9), {"Conv2d": 1, "BatchNorm": 1, "MaxPool2d": 1}),
    "near-misses": (near_misses, (2, 5, 16, 16), {"Conv2d": 2, "MaxPool": 1}),
    "volumes": (volumes, (3, 2, 2, 3, 2), {"Conv": 1, "BatchNorm": 1, "Relu": 0}),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_step_holds_our_operators_and_keeps_loss_and_gradients(name, device_backend):
    build, shape, counts = NETWORKS[name]
    net, y = build()
    model, batch = net.g.model(y=net.g.Sin(y).mean()), {"x": normal(*shape)}
    norms = [node for node in model.graph.node if node.op_type == "BatchNormalization"]
    # One scale of the frozen network trains, and the other norms only pass gradients on.
    fixed = {each for node in norms for each in node.input[1 if name == "frozen" and node is not norms[1] else 3 :]}
    weights = {name: array for name, array in initializers(model).items() if name not in fixed}
    frozen = [node.input[3] for node in norms if not node.attribute[0].i]
    step = ort_ops.training_model(model, loss=None, trainable=list(weights), frozen=frozen, optimizer="sgd", lr=1)
    kinds = Counter(node.op_type for node in step.graph.node)
    assert {op: kinds[op] for op in counts} == counts

    expected, found = run(ort_ops.grad(model, of="y", wrt=list(weights)), batch), run(step, batch, device_backend)
    assert found["loss"] == pytest.approx(expected["y"], abs=1e-5)
    changes = [(start - found[f"next/weight/{name}"]).ravel() for name, start in weights.items()]
    assert_close(np.concatenate(changes), np.concatenate([expected[f"{name}_grad"].ravel() for name in weights]), 3e-5)
