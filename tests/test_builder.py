import re

import numpy as np
import onnx
import pytest

import ort_ops
from tests.support import run

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) + 1


def evaluate(function, shape=("n", 3, 4)):
    g = ort_ops.Builder()
    model = g.model(y=function(g.input("x", "float32", shape)))
    if shape is not None:
        onnx.checker.check_model(model, full_check=True)
    return run(model, {"x": X})["y"]


@pytest.mark.parametrize("shape", [("n", 3, 4), (2, 3, 4), None])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (2 - x) * 3 / (x + 1) ** 2 + abs(-x) + 2**x / 1e7,
        lambda x: np.ones((2, 3), np.float32) @ x @ np.ones(4, np.float32),
        lambda x: ((x > 3) & ~(x >= 9) | (x < 2)).astype("int32"),
        lambda x: x.sum(1, keepdims=True) + x.mean((0, -1)).reshape(-1, 1) + x.max(),
        lambda x: x.transpose(2, 0, 1),
        lambda x: x[1],
        lambda x: x[:, -1, 1:3],
        lambda x: x[..., ::-2],
        lambda x: x[None, 0, ..., None, 2],
        lambda x: x[:, None, [2, 0]],
    ],
)
def test_values_behave_like_arrays(function, shape):
    np.testing.assert_allclose(evaluate(function, shape), function(X), rtol=1e-6, strict=True)


def test_a_model_with_a_weight_and_one_of_our_operators(backend):
    g, start = ort_ops.Builder(), np.eye(2, dtype=np.float32)
    x, t = g.input("x", "float32", ["n", 2]), g.input("t", "float32", ["n", 2])
    loss = ort_ops.ops.smooth_l1_loss(x @ g.weight("w", start), t, sigma=2)
    start[:] = 0
    model = g.model(loss=loss)
    assert onnx.printer.to_text(model.graph).startswith("main (float[n,2] x, float[n,2] t) => (float[n,1] loss)")
    assert run(model, {"x": X[0, :1, :2], "t": np.zeros((1, 2), "f")}, backend)["loss"].tolist() == [[2.75]]
    assert model == g.model(loss=loss)


def test_one_value_may_be_several_outputs_and_an_input_one():
    g = ort_ops.Builder()
    x = g.input("x", "float32", [1])
    y = g.Neg(x)
    found = run(g.model(a=y, b=y, c=x), {"x": np.ones(1, "f")})
    assert {name: value.item() for name, value in found.items()} == {"a": -1, "b": -1, "c": 1}


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: x + g.input("y", "float32", [5]), "Add: cannot take float32[n, 3], float32[5]"),
        (lambda g, x: x + g.input("y", "float64", [3]), "the types must be equal; convert one with astype"),
        (lambda g, x: x @ np.ones((4, 2)), "the inner dimensions must be equal"),
        (lambda g, x: x.astype("int64") * 0.5, "0.5 is not int64"),
        (lambda g, x: g.Rellu(x), "has no Rellu. Did you mean 'Relu'"),
        (lambda g, x: g.Softmax(x, axes=1), "Softmax has no attribute 'axes'. Did you mean 'axis'?"),
        (lambda g, x: g.Relu(), "Relu: takes 1 to 1 inputs, but has 0"),
        (lambda g, x: g.input("x", "float32", [1]), "The name 'x' is taken"),
        (lambda g, x: g.input("y", "floaty", [1]), "'floaty' is not an element type"),
        (lambda g, x: g.model(x=-x), "The output name 'x' is taken"),
        (lambda g, x: g.model(), "named outputs"),
        (lambda g, x: x + ort_ops.Builder().input("y", "float32", [3]), "belongs to another Builder"),
        (lambda g, x: bool(x > 0), "not known while the graph is built"),
        (lambda g, x: ort_ops.ops.elementwise_mul(X, X), "needs a value from an ort_ops.Builder"),
    ],
)
def test_mistakes_are_named(mistake, message):
    g = ort_ops.Builder()
    with pytest.raises(ort_ops.Error, match=re.escape(message)):
        mistake(g, g.input("x", "float32", ["n", 3]))


def test_offsets():
    np.testing.assert_array_equal(ort_ops.offsets([3, 0, 2]), np.array([0, 3, 3, 5], np.int64), strict=True)
    np.testing.assert_array_equal(ort_ops.offsets([]), np.array([0], np.int64), strict=True)
    assert ort_ops.offsets(np.array([200, 200], np.uint8)).tolist() == [0, 200, 400]


@pytest.mark.parametrize("lengths", [[1, -1], [1.5], [np.nan], [[1, 2]], [[1], [2, 3]], 3, ["a"]])
def test_bad_lengths(lengths):
    with pytest.raises(ort_ops.Error, match="lengths"):
        ort_ops.offsets(lengths)
