import numpy as np
import pytest

from ort_ops.runtime.gpu import staging
from ort_ops.runtime.state import lay_out
from tests.support import RANDOM


@pytest.mark.parametrize("backend", ["cpu", "standard"])
@pytest.mark.parametrize("rows", [0, 5, 20_011, 150_001])
def test_each_array_lands_in_its_slot_and_nothing_else_is_written(backend, rows, monkeypatch):
    monkeypatch.setattr(staging, "_THREADS", 7)
    feeds = {
        "bytes": RANDOM.integers(0, 200, rows + 3, np.uint8)[3:],
        "transposed": RANDOM.random((25, rows), np.float32).T,
        "empty": np.zeros((0, 2)),
        "scalar": np.array(7),
        "reversed": np.arange(rows)[::-1],
    }
    slots, size = lay_out(feeds)
    found, expected = np.full((2, size + 64), 255, np.uint8)
    for name, array in feeds.items():
        slots[name].within(expected)[...] = array
    staging.Staging(backend).fill(found[:size], slots, feeds)
    np.testing.assert_array_equal(found, expected)
