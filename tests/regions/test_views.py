"""Random chains of views, whose positions must come out as NumPy's."""

import math

import numpy as np
import pytest

import ort_ops
from tests.regions.harness import Fused
from tests.support import ROTATION

CHAINS = 40


def factored(random, size):
    divisor = int(random.choice([n for n in range(1, size + 1) if size % n == 0]))
    return [divisor, size // divisor]


def view(random, g, x, array):
    """The same random view of a value and of its array. The first axis may have any size."""
    axis = int(random.integers(1, array.ndim))
    size, before = array.shape[axis], (slice(None),) * axis
    kind = random.choice(["reshape", "reshape", "transpose", "transpose", "slice", "flip", "roll", "pad", "rows"])
    if kind == "reshape":
        first, rest = factored(random, math.prod(array.shape[1:]))
        shape = [first, *factored(random, rest)]
        return x.reshape(-1, *shape), array.reshape(-1, *shape)
    if kind == "transpose":
        order = [0, *(1 + random.permutation(array.ndim - 1)).tolist()]
        return x.transpose(*order), array.transpose(order)
    if kind == "rows":  # which mixes the open size in
        mixed = x.transpose(1, 0, 2, 3).reshape(-1, *array.shape[1:])
        return mixed, array.transpose(1, 0, 2, 3).reshape(array.shape)
    if kind == "pad":
        margins = random.integers(3, size=2).tolist()
        return g.Pad(x, margins, None, [axis]), np.pad(array, [margins if n == axis else (0, 0) for n in range(4)])
    cut = int(random.integers(size // 2 + 1))
    if kind == "roll" and cut:
        return g.Concat(x[*before, cut:], x[*before, :cut], axis=axis), np.roll(array, -cut, axis)
    part = slice(None, None, -1) if kind == "flip" else slice(cut, None, int(random.integers(1, 3)))
    return x[*before, part], array[*before, part]


@pytest.mark.parametrize("seed", [0, 1 + ROTATION])
def test_chains_of_views(seed, device):
    random, g = np.random.default_rng(seed), ort_ops.Builder()
    feeds, outputs, expected = {}, {}, {}
    for number in range(CHAINS):
        shape = random.choice([2, 4, 6, 8, 9, 14], 3).tolist()
        array = feeds[f"x{number}"] = np.arange(3 * math.prod(shape), dtype=np.float32).reshape(3, *shape)
        x = g.input(f"x{number}", "float32", [f"n{number}", *shape])
        for _ in range(random.integers(3, 12)):
            x, array = view(random, g, x, array)
        outputs[f"y{number}"], expected[f"y{number}"] = -x, -array
    fused = Fused(g.model(**outputs), device)
    for name, found in fused(feeds).items():
        np.testing.assert_array_equal(found, expected[name], name, strict=True)
    assert fused.regions
