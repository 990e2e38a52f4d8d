"""What decides whether a step may write in place, or be replayed."""

import numpy as np
import pytest

import ort_ops
from ort_ops.ir.value import live_nodes
from ort_ops.ops.first_fault import FIRST_FAULT
from ort_ops.ops.sum_of_squares import SUM_OF_SQUARES
from ort_ops.ops.weight_updates import SGD_UPDATE
from ort_ops.passes.schedule import fixed_values, in_place
from ort_ops.passes.schedule.shape_sources import read_shapes_early
from tests.helpers import normal, trainer
from tests.support import assert_close, open_session, run


@pytest.mark.parametrize(
    ("other_output", "is_safe"),
    [
        (lambda w, gradient: gradient * 2, True),
        (lambda w, gradient: w.builder.Shape(w), True),
        (lambda w, gradient: w * 2, False),
        (lambda w, gradient: w.reshape(1, 3) * 2, False),
        (lambda w, gradient: gradient.producer.input(0), False),
    ],
    ids=["later-reader-of-gradient", "shape", "late-reader", "late-reader-of-view", "view-is-returned"],
)
def test_a_weight_is_overwritten_only_after_all_its_readers(other_output, is_safe):
    g = ort_ops.Builder()
    w = g.input("w", "float32", [3])
    gradient = g.Tanh(g.Reshape(w, [-1]))
    (after,) = SGD_UPDATE(w, gradient, g.Expand(SUM_OF_SQUARES(gradient)[0], [4]))
    outputs = [after, other_output(w, gradient)]
    assert in_place.overwritable(live_nodes(g.nodes, outputs)[0], {"w": (w, after)}, outputs) == (
        {"w"} if is_safe else set()
    )


@pytest.mark.parametrize(
    ("build", "obstacle"),
    [
        (lambda g, x, n: g.Reshape(x, g.Shape(x)[::-1]), None),
        (lambda g, x, n: x[n], None),
        (lambda g, x, n: g.Size(g.NonZero(x)), "NonZero"),
        (lambda g, x, n: g.Shape(g.Range(0, n, 1)), "Range"),
        (lambda g, x, n: x[: n + 1], "Slice"),
        (lambda g, x, n: x + g.RandomNormalLike(x), "RandomNormalLike"),
        (lambda g, x, n: ort_ops.ops.sequence_expand(x, g.vector(0, n, n)), "SequenceExpand"),
        (lambda g, x, n: ort_ops.ops.sequence_expand(x, g.vector(0, n, n), x), None),
    ],
)
def test_only_steps_that_always_do_the_same_work_are_replayed(build, obstacle):
    g = ort_ops.Builder()
    result = build(g, g.input("x", "float32", ["rows", "width"]), g.input("n", "int64", []))
    found = fixed_values.obstacle(g, live_nodes(g.nodes, [result])[0])
    assert (found and found.op_type) == obstacle


def test_a_tensor_is_not_computed_for_its_shape_alone():
    g = ort_ops.Builder()
    x = g.input("x", "float32", ["rows", 6])
    y = x.reshape(g.Shape(g.Exp(x).transpose()))
    g.roots = {y}
    read_shapes_early(g)
    model = g.model(y=y)
    assert "Exp" not in {node.op_type for node in model.graph.node}
    assert run(model, {"x": normal(2, 6)})["y"].shape == (6, 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many_weights_of_any_size_are_updated_and_clipped_together(dtype, device_backend):
    sizes = [*range(1, 140), 2047, 2048, 8192, 8193, 65537, 200_003]
    g = ort_ops.Builder()
    x, start = g.input("x", dtype, [1]), {f"w{size}": normal(size, seed=size, dtype=dtype) for size in sizes}
    weights = [g.weight(name, array) for name, array in start.items()]
    joined = g.Concat(*(g.Concat(*weights[at : at + 30], axis=0) for at in range(0, len(sizes), 30)), axis=0)
    optimizer = ort_ops.optim.chain(ort_ops.optim.ClipByGlobalNorm(50), ort_ops.optim.SGD(0.5, momentum=0.5))
    one = trainer(
        g.model(loss=(joined * joined * x).sum()), device_backend, loss=None, optimizer=optimizer, trainable=list(start)
    )
    expected, velocity = np.concatenate(list(start.values())).astype(np.float64), 0
    for _ in range(5):
        one.step({"x": np.full(1, 0.5, dtype)})
        velocity = velocity / 2 + expected * 50 / np.linalg.norm(expected)
        expected = expected - velocity / 2
    found = one.weights()
    assert_close(np.concatenate([found[name] for name in start]), expected, 1e-6)


def test_the_first_of_many_faults_is_found(device_backend):
    g = ort_ops.Builder()
    bad, found = g.input("bad", "bool", ["n"]), g.input("found", "int64", ["n"])
    session = open_session(g.model(status=FIRST_FAULT(g.constant(np.zeros(4)), bad, found)[0]), device_backend)
    for count, first in [(1, 0), (5000, 1025), (16384, 16383), (16385, 16384), (100_000, 40_000), (100_000, 100_000)]:
        places = np.arange(count)
        status = run(session, {"bad": (places >= first) & ((places - first) % 7 == 0), "found": places * 2})["status"]
        assert status.tolist() == ([1, first, first * 2, 0] if first < count else [0] * 4)
