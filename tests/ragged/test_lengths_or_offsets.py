"""Mixing up lengths and offsets is caught, on every back end."""

import re

import numpy as np
import pytest

import ort_ops
from ort_ops import Ragged, ops
from tests.helpers import trainer
from tests.ragged.test_data import refused
from tests.support import open_session, run

ROWS = np.array([10, 20, 30], np.float32)
HINT = "Are these lengths? Use ort_ops.offsets(lengths)."
BAD_VALUES = {
    (0, -1, 1, 3): "Offsets[1] is -1, but offsets must never decrease, and the one before is 0.",
    (0, 1, 1, 4): "Offsets[3] is 4, but the last offset must equal the number of rows, 3.",
}


def expansion(ragged):
    """The rows are a weight, and are expanded as `y` is split."""
    g = ort_ops.Builder()
    y = g.input("y", "float32", ["rows"], levels=int(ragged))
    reference = (y,) if ragged else (g.input("y.bounds", "int64", ["bounds"]), y)
    return g.model(out=ops.sequence_expand(g.weight("x", ROWS), *reference, name="attend"))


def batch(bounds, ragged=True):
    return {"y": np.zeros(3, np.float32), "y.offsets.0" if ragged else "y.bounds": np.array(bounds)}


def test_in_a_session(backend):
    session = open_session(ort_ops.grad(expansion(ragged=True)), backend)
    results = run(session, batch([0, 1, 1, 3]))
    assert Ragged.from_dict(results, "out").to_lists() == [[10], [], [30, 30]]
    assert results["x_grad"].tolist() == [1, 0, 2]
    with pytest.raises(
        Exception, match=r"Offsets needs (4 entries, but has 3|one entry more than X has rows)"
    ) as caught:
        run(session, batch([1, 0, 2]))
    assert HINT in str(caught.value)
    for bounds, message in BAD_VALUES.items():
        if backend in ("standard", "cuda"):  # these cannot raise for a value
            assert np.isnan(run(session, batch(bounds))["out"]).any()
        else:
            with refused(f"SequenceExpand 'attend': {message}"):
                run(session, batch(bounds))


@pytest.mark.parametrize("ragged", [True, False])
def test_in_a_trainer(ragged, backend):
    one = trainer(expansion(ragged), backend, loss=None, optimizer="sgd", lr=3.0)  # the loss is the mean of 3 rows
    for bounds, message in {(1, 0, 2): HINT, **BAD_VALUES}.items():
        with pytest.raises(ort_ops.Error, match=f"Step 1: .*{re.escape(message)}"):
            float(one.step(batch(bounds, ragged)))
    assert float(one.step(batch([0, 1, 1, 3], ragged))) == pytest.approx(70 / 3)
    np.testing.assert_allclose(ROWS - one.weights()["x"], [1, 0, 2], atol=1e-5)
