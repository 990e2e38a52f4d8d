"""Recomputation changes how much is held, and nothing else."""

import numpy as np
import onnx
import pytest

import ort_ops
from tests.helpers import (
    assert_same_bits,
    classification,
    linear,
    loss_and_gradients,
    network,
    normal,
    regression,
    stack,
    tokens,
    trainer,
)


@pytest.mark.parametrize(
    ("model", "batch", "options"),
    [
        (stack(dropout=0.2), tokens(), {"loss": "cross_entropy"}),
        (stack(), tokens(), {"loss": "cross_entropy", "precision": "bfloat16", "frozen": ["table", "0.*"]}),
        (network(), classification(), {"loss": "cross_entropy"}),
        (linear(), regression(), {"loss": "mse"}),
    ],
    ids=["dropout", "half", "batch-norm", "one-node"],
)
def test_the_bits_stay_the_same(model, batch, options, device_backend):
    plain, frugal = (trainer(model, device_backend, recompute=choice, **options) for choice in (False, True))
    for _ in range(5):
        assert plain.step(batch) == frugal.step(batch)
    assert_same_bits(frugal.weights(), plain.weights())


def most_activations_held(step):
    """In elements for each token, were the nodes run in their order."""
    graph = onnx.shape_inference.infer_shapes(step).graph
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}
    last_read = {name: index for index, node in enumerate(graph.node) for name in node.input}
    held = np.zeros(len(graph.node))
    for index, node in enumerate(graph.node):
        for name in node.output:
            if len(shapes.get(name, ())) == 3:
                held[index : last_read[name] + 1] += shapes[name][2].dim_value
    return held.max()


def test_a_deep_model_holds_far_fewer_activations():
    steps = [ort_ops.training_model(stack(16), loss="cross_entropy", recompute=choice) for choice in (False, True)]
    plain, frugal = map(most_activations_held, steps)
    assert 0 < frugal < plain / 3


def test_random_nodes_are_not_drawn_again():
    g = ort_ops.Builder()
    hidden = g.input("x", "float32", ["n", 8]) * g.weight("w", np.ones(8, np.float32))
    for _ in range(12):
        hidden = hidden * g.RandomUniformLike(hidden, low=0.5, high=1.5)
    model = g.model(loss=hidden.sum())
    loss, gradients = loss_and_gradients(model, {"x": abs(normal(4, 8))}, loss=None, recompute=True)
    assert gradients["w"].sum() == pytest.approx(loss, rel=1e-4)  # the loss is linear in w, which is 1
