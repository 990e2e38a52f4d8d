"""Ragged as a value in the builder."""

import numpy as np
import pytest

import ort_ops
from ort_ops import Ragged, ops
from ort_ops.ir.value import Value
from tests.helpers import normal, plain_session
from tests.ragged.test_data import refused
from tests.support import finite_differences, open_session, run

LEVELS = [[0, 2, 2, 5], [0, 3, 4, 4, 6, 7]]
DATA = Ragged(normal(7, 4), LEVELS)
W = normal(4, 4, seed=1)


def start(levels=2):
    g = ort_ops.Builder()
    return g, g.input("x", "float32", ["rows", 4], levels=levels)


def cube(x):
    return x.reshape(-1, 2, 2)


ROW_WISE = {
    "arithmetic": lambda g, x: (2 - x) * x / (x**2 + W[0]),
    "weight": lambda g, x: x @ g.weight("w", W),
    "vector": lambda g, x: x @ W[0],
    "gemm": lambda g, x: g.Gemm(x, W, x),
    "per-row matrices": lambda g, x: W[:2, :2] @ cube(x) @ cube(x),
    "elementwise": lambda g, x: g.Where(x > 0, g.Tanh(x), 1.0),
    "lookup": lambda g, x: g.weight("table", W)[(x[:, 0] > 0).astype("int64")],
    "norm": lambda g, x: g.Softmax(g.LayerNormalization(x, W[0])),
    "reductions": lambda g, x: x.sum(1, keepdims=True) + x.max(-1)[:, None] + g.ArgMax(x, axis=1).astype(x),
    "layout": lambda g, x: g.Flatten(cube(x).transpose(0, 2, 1))[..., 1:],
    "join": lambda g, x: g.Concat(x, g.Tile(x, [1, 2]), g.Pad(x, [0, 1, 0, 0]), axis=-1),
    "split": lambda g, x: g.node("Split", [x], {"axis": 1, "num_outputs": 2}, 2).outputs[1],
    "einsum": lambda g, x: g.Einsum(x, W, equation="ri,ij->rj"),
    "one-hot": lambda g, x: g.OneHot((x[:, 0] > 0).astype("int64"), 2, [0.0, 1.0]),
    "convolution": lambda g, x: g.Conv(cube(x), np.ones((1, 2, 1), np.float32)),
    "ours": lambda g, x: ops.smooth_l1_loss(ops.elementwise_mul(x, x[:, 0], axis=0), x),
}
NOT_ROW_WISE = {
    "total": lambda g, x: x.sum(),
    "sum of rows": lambda g, x: x.sum(0, keepdims=True),
    "softmax over rows": lambda g, x: g.Softmax(x, axis=-2),
    "norm over rows": lambda g, x: g.LayerNormalization(x[:, 0], x.values[:, 0]),
    "running sum": lambda g, x: g.CumSum(x, 0),
    "transposed": lambda g, x: x.transpose(),
    "mixed rows": lambda g, x: (x.values @ x.transpose()) @ x,
    "gemm transposed": lambda g, x: g.Gemm(x, x.values, transA=1),
    "einsum": lambda g, x: g.Einsum(x, x, equation="ri,rj->ij"),
    "other rows": lambda g, x: x.reshape(-1, 2),
    "reversed": lambda g, x: g.Slice(x, [-1], [-(2**62)], [0], [-1]),
    "gathered": lambda g, x: g.Gather(x, g.ArgMax(x.values, axis=1, keepdims=0)),
    "stacked": lambda g, x: g.Concat(x, x, axis=0),
    "shifted": lambda g, x: g.Pad(x, [1, 0, -1, 0]),
    "new first axis": lambda g, x: x + np.ones((2, 1, 1), np.float32),
    "last axis of a vector": lambda g, x: x[:, 0][..., ::-1],
    "triangle": lambda g, x: g.Trilu(x),
}


@pytest.mark.parametrize("name", ROW_WISE)
def test_row_wise_operators_keep_levels_and_really_are_row_wise(name):
    g, x = start()
    y = ROW_WISE[name](g, x)
    assert isinstance(y, Ragged) and y.offsets == x.offsets
    assert {type(value) for node in g.nodes for value in (*node.inputs, *node.outputs) if value is not None} == {Value}
    session = open_session(g.model(y=y))
    whole, part = (Ragged.from_dict(run(session, data.to_dict("x")), "y") for data in (DATA, DATA[[2, 0]]))
    np.testing.assert_allclose(part.values, whole[[2, 0]].values, rtol=1e-5, atol=1e-6)
    assert [level.tolist() for level in whole.offsets] == LEVELS


@pytest.mark.parametrize("name", NOT_ROW_WISE)
def test_other_operators_drop_levels(name):
    assert type(NOT_ROW_WISE[name](*start())) is Value


def test_the_sequence_operators_carry_levels(backend):
    g, x = start()
    sentences = ops.sequence_pool(x)
    documents = ops.sequence_pool(sentences)
    assert sentences.offsets == x.offsets[:1] and type(documents) is Value
    assert ops.sequence_expand(sentences, y=x).offsets == x.offsets
    model = g.model(
        documents=documents,
        to_rows=ops.sequence_expand(sentences, x),
        to_sentences=ops.sequence_expand(documents, x, level=0),
        softmax=ops.sequence_softmax(x),
        repeated=ops.sequence_repeat(x, [2, 0, 1, 1, 2]) - ops.sequence_repeat(x * 2, [2, 0, 1, 1, 2]),
        twice=ops.sequence_repeat(x, repeats=2),
    )
    results = run(model, DATA.to_dict("x"), backend)
    lists = [list(document) for document in DATA]
    copies = iter([2, 0, 1, 1, 2])
    expected = {
        "to_rows": [[np.tile(rows.sum(0), (len(rows), 1)) for rows in each] for each in lists],
        "to_sentences": [[sum(rows.sum(0) for rows in each)] * len(each) for each in lists],
        "softmax": [[np.exp(rows) / np.exp(rows).sum(0) for rows in each] for each in lists],
        "repeated": [[-rows for rows in each for _ in range(next(copies))] for each in lists],
        "twice": [[rows for rows in each for _ in range(2)] for each in lists],
    }
    for name, nested in expected.items():
        found, wanted = Ragged.from_dict(results, name), Ragged.from_lists(nested, 1 if name == "to_sentences" else 2)
        np.testing.assert_equal(found.offsets, wanted.offsets, err_msg=name)
        np.testing.assert_allclose(found.values, wanted.values, rtol=1e-5, atol=1e-6, err_msg=name)
    np.testing.assert_allclose(results["documents"], [each.values.sum(0) for each in DATA], rtol=1e-5)


@pytest.mark.parametrize("levels", [1, 2])
def test_padding_in_the_graph_is_as_for_arrays(levels, backend):
    g, x = start(levels)
    padded, mask = x.to_padded(-7)
    back = Ragged.from_padded(padded, mask.astype("int32"))
    session = open_session(
        g.model(padded=padded, mask=mask, back=back, same=Ragged.from_lengths(x.values, x.lengths)), backend
    )
    full = Ragged(DATA.values, LEVELS[-levels:])
    for data in (full, full[[levels % 2 + 1]], full[:0]):  # the second has only an empty sequence
        results, expected = run(session, data.to_dict("x")), data.to_padded(-7)
        np.testing.assert_array_equal(results["padded"], expected[0], strict=True)
        np.testing.assert_array_equal(results["mask"], expected[1], strict=True)
        assert Ragged.from_dict(results, "back").to_lists() == Ragged.from_padded(*expected).to_lists()
        assert Ragged.from_dict(results, "same").to_lists() == data.to_lists()


def test_gradients_pass_through_padding_and_ignore_what_it_holds(backend):
    g = ort_ops.Builder()
    ragged = Ragged.from_padded(g.input("x", "float64", ["n", "t", 2]), g.input("mask", "bool", ["n", "t"]))
    padded, _ = (ops.sequence_softmax(ragged) * ragged).to_padded(1)
    model = g.model(y=(padded * normal(3, 2, 2, dtype=np.float64)).sum())
    mask = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 0]], bool)
    x, forward = np.where(mask[..., None], normal(3, 3, 2, dtype=np.float64), np.nan), open_session(model)
    expected = finite_differences(lambda x: run(forward, {"x": x, "mask": mask})["y"], x)
    found = run(ort_ops.grad(model, wrt="x"), {"x": x, "mask": mask}, backend)["x_grad"]
    assert expected[mask].all() and not found[~mask].any()
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("level, bad", [(0, [2, 0, 3]), (0, [0, 2, 2, 2**40]), (1, [0, 3, -4, 4, 6, 7])])
def test_padding_refuses_bad_offsets_on_any_level(level, bad, backend):
    g, x = start()
    with pytest.raises(Exception, match="to_padded: offsets must start at 0"):
        run(g.model(y=x.to_padded()[0]), DATA.to_dict("x") | {f"x.offsets.{level}": np.array(bad)}, backend)


def test_repeating_does_not_make_bad_outer_offsets_good():
    g, x = start()
    results = run(g.model(y=ops.sequence_repeat(x, 2)), DATA.to_dict("x") | {"x.offsets.0": np.array([0, -2, -1])})
    with refused("level 0"):
        Ragged.from_dict(results, "y")


def test_a_saved_model_has_plain_tensors_whose_names_survive_every_pass(tmp_path):
    g, x = start()
    g.model(tmp_path / "m.onnx", y=ops.sequence_pool(x @ g.weight("w", W)), z=x)
    names = ["y", "y.offsets.0", "z", "z.offsets.0", "z.offsets.1"]
    for model in (
        tmp_path / "m.onnx",
        *(change(tmp_path / "m.onnx") for change in (ort_ops.lower, ort_ops.fuse, ort_ops.grad)),
    ):
        session = plain_session(model)
        assert [each.name for each in session.get_inputs()] == ["x", "x.offsets.0", "x.offsets.1"]
        assert [each.name for each in session.get_outputs()][:5] == names
        assert session.run(["y.offsets.0"], DATA.to_dict("x"))[0].tolist() == LEVELS[0]


def test_constants_and_branches_take_ragged_values():
    g, x = start()
    assert (Ragged(g.constant([1, 2, 3]), [0, 1, 3]) + 1).offsets
    y = g.If(x.sum() > -99, then_branch=lambda: [x * 2], else_branch=lambda: [x])
    np.testing.assert_array_equal(run(g.model(y=y), DATA.to_dict("x"))["y"], DATA.values * 2)


MISTAKES = {
    "Add: the ragged operands have different offsets": lambda g, x: x + g.input("y", "float32", ["m", 4], levels=2),
    "Sub: the ragged operands have different offsets": lambda g, x: (
        ops.sequence_repeat(x, 2) - ops.sequence_repeat(x, 3)
    ),
    "Mul: the ragged operands have different offsets": lambda g, x: x * ops.sequence_pool(x),
    "differ in rank": lambda g, x: x * x.sum(1),
    "Only the axes within a row": lambda g, x: x[1:],
    "sequence_pool needs a Ragged": lambda g, x: ops.sequence_pool(x.transpose()),
    "takes no offsets with a Ragged": lambda g, x: ops.sequence_softmax(x, x.offsets[0]),
    "only the levels 0 to 1": lambda g, x: ops.sequence_expand(x.values, x, level=2),
    "`level` chooses among": lambda g, x: ops.sequence_expand(x.values, x.offsets[0], level=0),
    "not those of the ragged `y`": lambda g, x: ops.sequence_expand(x.values, x.offsets[0], x),
    "Are these lengths?": lambda g, x: Ragged(x.values, [1, 0, 2]),
    "Offsets has type int32": lambda g, x: Ragged(x.values, g.input("o", "int32", ["s"])),
    "different Builders": lambda g, x: Ragged(x.values, start()[1].offsets),
    "needs bool or integers": lambda g, x: Ragged.from_padded(x.values, x.values),
    "this is a graph value": lambda g, x: x.to_lists(),
    "needs rank 1 or more": lambda g, x: g.input("s", "float32", [], levels=1),
    "taken by a ragged output's offsets": lambda g, x: g.model(y=x, **{"y.offsets.0": x.values}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_at_their_line(message):
    with refused(message):
        MISTAKES[message](*start())
