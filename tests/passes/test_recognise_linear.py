"""Recognised and canonicalised linear layers give the values and gradients of the graph that spelled them out."""

from collections import Counter

import numpy as np
import pytest

import ort_ops
from ort_ops.autodiff.gradients import gradients
from ort_ops.ir.idioms import shape_of
from ort_ops.onnx_io import files
from ort_ops.ops.cross_entropy import CROSS_ENTROPY
from ort_ops.passes.canonicalise.gradients import canonicalise_gradients
from ort_ops.passes.program import import_model
from ort_ops.passes.recognise import recognise
from ort_ops.passes.schedule.batched_copies import batch_copies
from tests.helpers import loss_and_gradients
from tests.passes.test_recognise_attention import BATCH, LENGTH, WIDTH, Parts
from tests.support import assert_close, run


def rebuilt(model, wrt):
    """The model's output and gradients as a training step computes them, and how often it has each operator."""
    program = import_model(files.load(model))
    g, y = program.builder, program.outputs["y"]
    recognise(g)
    found = gradients(y, [g.inputs[name] for name in wrt])
    outputs = {"y": y, **{f"{name}_grad": each for name, each in zip(wrt, found, strict=True)}}
    g.roots.update(found)
    canonicalise_gradients(g)
    batch_copies(g)
    needed, counts = set(outputs.values()), Counter()
    for node in reversed(g.nodes):
        if node.op_type != "Shape" and not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            counts[node.op_type] += node.output.dtype.is_floating_point()
    return files.deliver(program.export(outputs), None), counts


def check(pattern, expected_counts, backend, tolerance=2e-5):
    parts = Parts("float32")
    model = parts.g.model(y=parts.g.Sin(pattern(parts) / 16))
    wrt = [name for name, array in parts.feeds.items() if array.dtype.kind == "f"]
    fused, counts = rebuilt(model, wrt)
    assert {name: counts[name] for name in expected_counts} == expected_counts
    expected = run(ort_ops.grad(model, of="y", wrt=wrt), parts.feeds)
    found = run(fused, parts.feeds, backend)
    scale = max(abs(array).max() for array in expected.values())  # a key's bias has a gradient of 0
    for name, actual in found.items():
        assert_close(actual + scale / 100, expected[name] + scale / 100, tolerance, name)


def layer(p, x, columns=WIDTH):
    return x @ p.input(WIDTH, columns) + p.input(columns)


def flat_gemm(p, restore):
    x = p.input("batch", "length", WIDTH)
    y = p.g.Gemm(x.reshape(-1, WIDTH), p.input(WIDTH, 5), p.input(5))
    return y.reshape(*restore(shape_of(x, 0, 1), shape_of(x, 1, 2)), 5)


def self_attention(p, keys=None):
    x = p.tokens()
    q, k, v = (layer(p, each) for each in (x, x if keys is None else keys, x))
    return p.finish(p.scores(q, k) / 64, v) + x


def shared_projection(p):
    x = p.tokens()
    q, k, v = (layer(p, x) for _ in range(3))
    return p.finish(p.scores(q, k) / 64, v) * v


def some_biases(p):
    x = p.tokens()
    q, k, v = (x @ p.input(WIDTH, WIDTH).transpose(1, 0) for _ in range(3))
    return p.finish(p.scores(q + p.input(WIDTH), k) / 64, v)


def used_before_the_bias(p):
    y = p.tokens() @ p.input(WIDTH, WIDTH)
    return (y + p.input(WIDTH)) * y


def shared_weight(p):
    weight = p.input(WIDTH, WIDTH)
    return p.g.Tanh(p.g.Tanh(p.tokens() @ weight / 4) @ weight / 4) @ weight


def language_model(p, also=lambda logits: 0):
    table = p.input(1027, WIDTH)
    p.feeds["ids"] = np.array([[0, 1026, 5, 5]] * BATCH)
    ids = p.g.input("ids", "int64", ["batch", LENGTH])
    logits = table[ids] / 4 @ table.transpose(1, 0)
    return CROSS_ENTROPY(logits, 1026 - ids)[0].astype("float32") + also(logits)


def gemm(**attributes):
    return lambda p: p.g.Gemm(p.input(4, 4), p.input(4, 4), p.input(4), **attributes)


ONE = {"Linear": 2, "LinearGrad": 1, "MatMul": 0, "Gemm": 0, "Add": 0, "SumToShape": 0, "Transpose": 0}
NONE, NO_BIAS = {"Linear": 0}, {"Linear": 2, "Add": 1}
PATTERNS = {
    "product and bias": (lambda p: layer(p, p.tokens(), 5), ONE),
    "bias first, as a row": (lambda p: p.input(1, 1, 5) + p.tokens() @ p.input(5, WIDTH).transpose(), ONE),
    "vector": (lambda p: layer(p, p.input(WIDTH)), ONE),
    "gemm": (gemm(transB=1), ONE),
    "gemm between reshapes": (lambda p: flat_gemm(p, lambda batch, length: (batch, length)), ONE | {"Reshape": 0}),
    "residual": (lambda p: layer(p, x := p.tokens()) + x, ONE),
    "shared weight": (shared_weight, {"Linear": 6, "LinearGrad": 3, "Add": 0}),
    "self-attention": (self_attention, {"Linear": 2, "LinearGrad": 1, "FusedAttention": 1, "SplitThree": 2}),
    "some biases": (some_biases, {"Linear": 2, "LinearGrad": 1, "FusedAttention": 1}),
    "tied table": (language_model, ONE | {"IndexAdd": 0, "Add": 1}),
    # Near misses
    "alpha": (gemm(alpha=2.0), NONE),
    "beta": (gemm(beta=2.0), NONE),
    "transposed input": (gemm(transA=1), NONE),
    "bias of gemm by row": (lambda p: p.g.Gemm(p.input(4, 4), p.input(4, 4), p.input(4, 1)), NONE),
    "batched": (lambda p: p.tokens() @ p.input(1, WIDTH, 5), NONE),
    "transpose that does nothing": (lambda p: p.tokens() @ p.g.Transpose(p.input(16, 16), perm=[0, 1]), {"Linear": 2}),
    "bias by row": (lambda p: p.input(4, 4) @ p.input(4, 4) + p.input(4, 1), NO_BIAS),
    "bias of one": (lambda p: p.input(4, 4) @ p.input(4, 4) + p.input(1), NO_BIAS),
    "bias that adds an axis": (lambda p: p.input(4, 4) @ p.input(4, 4) + p.input(1, 1, 4), NO_BIAS),
    "two biases": (lambda p: layer(p, p.tokens()) + p.input(WIDTH), NO_BIAS),
    "used before the bias": (used_before_the_bias, {"Linear": 2}),
    "other reshape": (lambda p: flat_gemm(p, lambda batch, length: (length, batch)), {"Linear": 2, "Reshape": 4}),
    "cross-attention": (lambda p: self_attention(p, keys=p.tokens()), {"Linear": 6, "FusedAttention": 1}),
    "projection used twice": (shared_projection, {"Linear": 6, "FusedAttention": 1}),
    "logits used twice": (lambda p: language_model(p, lambda logits: logits.mean()), {"Linear": 2}),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_patterns_keep_their_values_and_gradients(name, device_backend):
    check(*PATTERNS[name], device_backend)


def test_an_odd_vocabulary_is_padded():
    parts = Parts("float32")
    nodes = rebuilt(parts.g.model(y=language_model(parts)), ["x0"])[0].graph.node
    settings = [{each.name: each.i for each in node.attribute} for node in nodes if node.op_type == "CrossEntropy"]
    assert [each["classes"] for each in settings] == [1027]


@pytest.mark.parametrize("uses", [1, 2])
def test_a_master_weight_gets_its_gradient_unrounded(uses, device_backend):
    g = ort_ops.Builder()
    x, weight = g.input("x", "float16", [3, 1]), g.input("w", "float32", [1, 1]).astype("float16")
    y = x @ weight if uses == 1 else (x @ weight).astype("float32") + (x * x @ weight).astype("float32")
    feeds = {"x": np.array([[8], [8], [2.0**-8]], np.float16), "w": np.ones((1, 1), np.float32)}
    expected = (feeds["x"].astype(np.float64) ** np.arange(1, uses + 1)).sum()
    assert float(np.float16(expected)) != expected
    assert run(rebuilt(g.model(y=y), ["w"])[0], feeds, device_backend)["w_grad"].item() == expected


def test_a_round_trip_in_the_model_still_rounds():
    g = ort_ops.Builder()
    model = g.model(y=(g.input("x", "float32", [1, 1]) @ np.ones((1, 1))).astype("float16").astype("float32"))
    assert run(rebuilt(model, ["x"])[0], {"x": np.full((1, 1), 2049, np.float32)})["y"].item() == 2048


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_step_prepares_its_weights_in_a_few_nodes(precision, device_backend):
    """Two layers, whose weights are stored opposite ways round, against the gradients of the model as it is."""
    p = Parts("float32")
    x, weights = p.tokens(), {}

    def weight(*shape):
        name = f"w{len(weights)}"
        weights[name] = p.random.normal(size=shape).astype(np.float32) / 4
        return p.g.weight(name, weights[name])

    for order in ((0, 1), (1, 0)):
        q, k, v = (x @ weight(WIDTH, WIDTH).transpose(*order) + weight(WIDTH) for _ in range(3))
        x = p.finish(p.scores(q, k) / 2, v).reshape(shape_of(x, 0, 2), WIDTH) @ weight(WIDTH, WIDTH)
    model = p.g.model(y=(x * x).mean())
    options = {"loss": None, "precision": precision}
    counts = Counter(node.op_type for node in ort_ops.training_model(model, **options).graph.node)
    assert (counts["JoinThree"], counts["SplitThree"], counts["Narrow"]) == (4, 4, 2 * (precision == "float16"))

    expected = run(ort_ops.grad(model, of="y"), p.feeds)
    found = loss_and_gradients(model, p.feeds, device_backend, **options)[1]
    for name in weights:
        tolerance = 1e-5 if precision == "float32" else 3e-3
        np.testing.assert_allclose(found[name], expected[f"{name}_grad"], atol=tolerance, err_msg=name)
