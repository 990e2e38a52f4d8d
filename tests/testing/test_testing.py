"""`ort_ops.testing`: on random graphs, and on planted faults, to show that it can fail."""

import dataclasses
import re

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import ort_ops
from ort_ops import ops
from ort_ops.cli import main
from ort_ops.ir.table import OPERATORS, RULES
from ort_ops.testing import Mismatch, check_backends, check_gradients
from tests.serving.model import feeds, model
from tests.support import parse


def _rows(x):
    return x.builder.Shape(x, end=1)


def _expand(x, y, weight):
    """Drops the first row and doubles the last, so that the shape stays."""
    g = x.builder
    return ops.sequence_expand(x, g.vector(0, g.Range(0, _rows(x).reshape() - 1, 1), _rows(x)), y)


# Each takes two values of shape [n, 3] and a way to make weights, and gives another.
LAYERS = {
    "smooth_l1": lambda x, y, weight: ops.smooth_l1_loss(x, y, sigma=0.8) - y,
    "weighted_smooth_l1": lambda x, y, weight: ops.smooth_l1_loss(x, y, y, x) * weight(3) * 0.2,
    "modified_huber": lambda x, y, weight: (
        ops.modified_huber_loss(x, (x.builder.named["x"] * 0 + [1, 0, 1]).astype("int64")) * 0.3
    ),
    "gate": lambda x, y, weight: ops.elementwise_mul(x, weight(3)),
    "row_gate": lambda x, y, weight: ops.elementwise_mul(y.mean(1), x, axis=0),
    "expand": _expand,
    "dense": lambda x, y, weight: x @ weight(3, 3) + weight(1, 3),
    "tanh": lambda x, y, weight: x.builder.Tanh(x * y),
    "relu": lambda x, y, weight: x.builder.Relu(x + weight()),
    "attention": lambda x, y, weight: x.builder.Softmax(x @ y.transpose(1, 0)) @ y,
    "normalise": lambda x, y, weight: x.builder.LayerNormalization(x, weight(3), epsilon=0.1),
    "shuffle": lambda x, y, weight: x.builder.Concat(x[:, [2, 2]], y[::-1, :1], axis=1),
    "centre": lambda x, y, weight: (x - y.mean(0, keepdims=True)) / (y * y + 1),
}


@st.composite
def graphs(draw):
    dtype, rows = draw(st.sampled_from(["float64", "float32"])), draw(st.integers(1, 4))
    g, random = ort_ops.Builder(draw(st.sampled_from([18, 21]))), np.random.default_rng(draw(st.integers(0, 1000)))
    shape = [draw(st.sampled_from([rows, "n", None])), 3]
    values = [g.input(name, dtype, shape) for name in "xy"]

    def weight(*sizes):
        return g.weight(f"w{len(g.initializers)}", random.normal(size=sizes).astype(dtype))

    for name in draw(st.lists(st.sampled_from(list(LAYERS)), min_size=2, max_size=7)):
        values.append(
            LAYERS[name](values[-1], draw(st.sampled_from(values[:2])), weight) + draw(st.sampled_from(values)) * 0.5
        )
    return g.model(out=values[-1]), {name: random.normal(size=(rows, 3)).astype(dtype) for name in "xy"}


@pytest.mark.filterwarnings("error:.*could not be checked", "ignore:.*does not depend on")
@settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@pytest.mark.usefixtures("python")
@given(graphs())
def test_random_graphs(graph):
    forward, arrays = graph
    variables = check_gradients(forward, arrays)
    gradient = ort_ops.grad(forward, wrt=variables)
    onnx.checker.check_model(gradient, full_check=True)
    assert {"standard", "python"} <= set(check_backends(gradient, arrays))


def dense(dtype="float32", scale=1):
    g, random = ort_ops.Builder(), np.random.default_rng(0)
    hidden = g.Tanh(g.input("x", dtype, ["n", 30]) @ g.weight("w", (random.normal(size=(30, 20)) / 5).astype(dtype)))
    return g.model(y=hidden * scale), {"x": random.normal(size=(4, 30))}


@pytest.mark.parametrize(
    ("dtype", "scale", "error"),
    [("float64", 1, 1e-4), ("float32", 1, 0.02), ("float32", 1e-4, 0.02), ("float16", 1, 0.2)],
)
def test_a_planted_wrong_rule_is_caught(dtype, scale, error, monkeypatch):
    assert check_gradients(*dense(dtype, scale)) == ["x", "w"]
    monkeypatch.setitem(RULES, ("", "Tanh"), lambda node, dy: [dy * (1 - node.output * node.output) * (1 + error)])
    with pytest.raises(Mismatch, match=r"The gradient of 'y' by 'x' is \S+ at \[\d+, \d+\], but differences give"):
        check_gradients(*dense(dtype, scale))


@pytest.mark.parametrize("wrong", [lambda dy: None, lambda dy: dy * np.nan])
def test_a_lost_gradient_is_caught_where_there_is_no_float64_kernel(wrong, monkeypatch):
    forward, arrays = parse("g(float[n] x) => (float[n] y) { y = Erf(x) }"), {"x": np.linspace(-1, 1, 100)}
    assert check_gradients(forward, arrays) == ["x"]
    monkeypatch.setitem(RULES, ("", "Erf"), lambda node, dy: [wrong(dy)])
    with pytest.raises(Mismatch):
        check_gradients(forward, arrays)


def test_kinks_give_a_warning_rather_than_a_verdict():
    with pytest.warns(UserWarning, match="could not be checked in 2 of 2 directions"):
        check_gradients(parse("g(float[n] x) => (float[n] y) { y = Relu(x) }"), {"x": [0, 0]})


def test_the_first_node_where_back_ends_part_is_named(monkeypatch, python):
    key = ("ai.ort_ops", "ModifiedHuberLoss")
    right = OPERATORS[key]
    assert len(check_backends(model(), feeds())) >= 2
    wrong = dataclasses.replace(right, decompose=lambda x, y: [each * 1.01 for each in right.decompose(x, y)])
    monkeypatch.setitem(OPERATORS, key, wrong)
    with pytest.raises(Mismatch, match="python and standard first part at ModifiedHuberLoss 'margin'"):
        check_backends(model(), feeds())


def test_bfloat16(backend):
    g = ort_ops.Builder()
    forward = g.model(y=ops.smooth_l1_loss(*(g.input(name, "bfloat16", [2, 2]) for name in "ab")))
    arrays = {"a": [[0.5, 3], [-2, 1]], "b": [[0, 0], [0, 0.25]]}
    assert check_gradients(forward, arrays, backend=backend) == ["a", "b"]
    assert "standard" in check_backends(forward, arrays)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: check_gradients(dense()[0], {}), "The feeds lack 'x'"),
        (lambda: check_backends(dense()[0], {"X": 1}), "no input 'X'. Did you mean 'x'"),
        (lambda: check_gradients(dense()[0], {"x": np.ones((2, 2))}), "does not run on these feeds"),
        (lambda: check_gradients(*dense(), wrt="y"), "can only move an input or an initializer"),
        (lambda: check_backends(*dense(), backends=["standard"]), "needs two back ends"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ort_ops.Error, match=message):
        mistake()


def test_the_check_command_runs_both_on_made_up_inputs(tmp_path, capsys, monkeypatch, python):
    path = str(tmp_path / "model.onnx")
    onnx.save(model(), path)
    assert main(["check", path]) == 0
    printed = capsys.readouterr().out
    assert "gradients: agree with finite differences, for 1 of 1 tensors" in printed
    assert re.search("back ends: standard, python.* agree", printed)
    right = RULES["ai.ort_ops", "SequenceExpand"]
    monkeypatch.setitem(RULES, ("ai.ort_ops", "SequenceExpand"), lambda node, dy: right(node, dy * 1.1))
    np.savez(tmp_path / "feeds.npz", **feeds())
    assert main(["check", path, "--feeds", str(tmp_path / "feeds.npz")]) == 1
    assert "gradients: FAILED. The gradient of 'loss' by 'gate'" in capsys.readouterr().out
    assert main(["check", path, "--no-numeric"]) == 0
    assert main(["check", path, "--feeds", path]) == 1
    assert "Save it with numpy.savez" in capsys.readouterr().err
