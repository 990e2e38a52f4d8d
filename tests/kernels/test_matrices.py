"""Matrix products, bias gradients and embedding gradients, on shapes that reach every path.

Inputs are -1, 0 and 1, so every sum is exact, and results must equal NumPy's.
"""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.kernels.harness import FLOATS, run, wide

# Rows, columns and depth.
SIZES = [
    (1, 1, 1),
    (5, 17, 3),
    (12, 64, 8),
    (50, 35, 259),
    (4, 300, 20),
    (131, 72, 136),
    (3, 4, 0),
    (0, 3, 2),
    (2, 0, 3),
]


@pytest.fixture(params=FLOATS, ids=str)
def dtype(request):
    return request.param


def wide_type(dtype):
    return dtype if dtype == np.float64 else np.dtype(np.float32)


def integers(dtype, *shape):
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(dtype)


def check(device, op, inputs, expected, **options):
    shapes = [None if each is None else each.shape for each in expected]
    for found, each in zip(run(device, op, inputs, shapes, **options), expected, strict=True):
        if each is not None:
            np.testing.assert_array_equal(wide(found), wide(each), err_msg=f"{op} {each.shape} {options}")


def padded(array, count, value):
    return np.concatenate([array, np.full((len(array), count), value, array.dtype)], axis=1)


def scattered(updates, indices, rows):
    total = np.zeros((rows, updates.shape[1]))
    np.add.at(total, indices, wide(updates))
    return total


@pytest.mark.parametrize("transposed", [0, 1])
def test_linear(device_backend, dtype, transposed):
    for (rows, columns, depth), shift in itertools.product(SIZES, [0, 1]):
        x, weight = integers(dtype, rows, depth), integers(dtype, depth, columns)
        bias, addend = integers(dtype, columns), integers(dtype, rows, columns)
        stored, y = weight.T.copy() if transposed else weight, wide(x) @ wide(weight)
        options = {"shift": shift, "transposed": transposed, "tf32": shift}
        check(device_backend, "Linear", [x, stored], [y.astype(dtype)], **options)
        y += wide(bias)
        check(device_backend, "Linear", [x, stored, bias, addend], [(y + wide(addend)).astype(dtype)], **options)
        expected = [padded(y.astype(dtype), 5, 0)]
        check(device_backend, "Linear", [padded(x, 5, np.nan), stored, bias], expected, skipped=5, padding=5, **options)


@pytest.mark.parametrize("transposed", [0, 1])
def test_linear_gradient(device_backend, dtype, transposed):
    wider = wide_type(dtype)
    for (depth, columns, rows), shift in itertools.product(SIZES, [0, 1]):
        x, dy = integers(dtype, rows, depth), integers(dtype, rows, columns)
        d_weight = (wide(dy).T @ wide(x) if transposed else wide(x).T @ wide(dy)).astype(wider)
        d_bias, addend = wide(dy).sum(0).astype(wider), integers(wider, *d_weight.shape)
        options = {"shift": shift, "transposed": transposed, "tf32": shift}
        check(device_backend, "LinearGrad", [dy, x, addend], [d_weight + addend, None], **options)
        inputs = [padded(dy, 5, np.nan), padded(x, 3, np.nan)]
        check(device_backend, "LinearGrad", inputs, [d_weight, d_bias], skipped=3, padding=5, **options)


@pytest.mark.parametrize("transposed", [0, 1])
def test_a_large_layer_with_an_odd_width(device_backend, dtype, transposed):
    """On CUDA these products are split, or their operands are aligned or transposed first."""
    rows, depth = (1032, 520) if device_backend == "cuda" else (8, 8)
    x, weight, bias = integers(dtype, rows, depth), integers(dtype, depth, 2051), integers(dtype, 2051)
    dy, addend = integers(dtype, rows, 2051), integers(dtype, rows, depth)
    stored, options = weight.T.copy() if transposed else weight, {"transposed": transposed, "padding": 5, "tf32": 1}
    y, dx = wide(x) @ wide(weight) + wide(bias), wide(dy) @ wide(weight).T + wide(addend)
    check(device_backend, "Linear", [x, stored, bias], [padded(y.astype(dtype), 5, 0)], **options)
    d_weight = (wide(dy).T @ wide(x) if transposed else wide(x).T @ wide(dy)).astype(wide_type(dtype))
    dy = padded(dy, 5, np.nan)
    check(device_backend, "LinearGrad", [dy, x, d_weight], [2 * d_weight, None], **options)
    options = {"transposed": 1 - transposed, "skipped": 5, "tf32": 1}
    check(device_backend, "Linear", [dy, stored, None, addend], [dx.astype(dtype)], **options)


@pytest.mark.parametrize("count", [0, 70, 8193])
def test_linear_gradient_adds_to_indexed_rows(device_backend, dtype, count):
    x, dy, updates = integers(dtype, 4, 9), integers(dtype, 4, 6), integers(wide_type(dtype), count, 6)
    indices = np.random.default_rng(0).integers(-9, 9, count)
    expected = wide(x).T @ wide(dy) + scattered(updates, indices, 9)
    check(device_backend, "LinearGrad", [dy, x, updates, indices], [expected.astype(updates.dtype), None])


def test_a_bad_index_is_named_or_gives_nan(device_backend, dtype):
    x, updates = integers(dtype, 2, 2), integers(wide_type(dtype), 2, 2)
    arguments = device_backend, "LinearGrad", [x, x, updates, np.array([0, 2])], [updates.shape, None]
    if device_backend == "cuda":
        assert np.isnan(run(*arguments)[0]).all()
    else:
        with pytest.raises(Exception, match=r"Indices\[1\] is 2, but there are only 2 rows"):
            run(*arguments)


def test_bias_gradient(device_backend, dtype):
    for rows, columns in [(128, 8), (513, 40), (131, 2200), (129, 4312), (8192, 24)]:
        dy = integers(dtype, rows, columns)
        check(device_backend, "SumToShape", [dy, np.array([columns])], [wide(dy).sum(0).astype(dtype)])


def test_embedding_gradient(device_backend, dtype):
    random = np.random.default_rng(0)
    for lengths, width in [([1, 0, 31, 32, 33, 64, 65, 1, 33, 33, 300], 131), ([8192], 3), ([2, 0, 1] * 150, 40)]:
        indices = random.permutation(np.repeat(np.arange(len(lengths)), lengths))
        updates = integers(dtype, len(indices), width)
        expected = [scattered(updates, indices, len(lengths)).astype(dtype)]
        for shift in (0, 1):
            check(device_backend, "IndexAdd", [updates, indices, np.array(len(lengths))], expected, shift=shift)


def test_bits_depend_on_neither_threads_nor_other_runs(device_backend, dtype):
    x, weight = (np.random.default_rng(0).normal(size=shape).astype(dtype) for shape in [(100, 300), (300, 140)])

    def product(threads):
        return run(device_backend, "Linear", [x, weight], [(100, 140)], threads=threads)[0].tobytes()

    with ThreadPoolExecutor(3) as pool:
        assert len({product(1), product(3), *pool.map(product, [3] * 6)}) == 1


@pytest.mark.parametrize("device_backend", ["cpu"], indirect=True)
def test_a_weight_gradient_over_a_million_rows_is_accurate(device_backend):
    """Equal terms round the same way every time. On CUDA, cuBLASLt decides the order of the additions."""
    x = np.full((1_000_000, 3), np.float32([0.1, 0.3, 0.7]))
    d_weight, _ = run(device_backend, "LinearGrad", [np.ones((len(x), 1), np.float32), x], [(3, 1), None])
    np.testing.assert_allclose(d_weight[:, 0], len(x) * wide(x[0]), rtol=1e-5)


@pytest.mark.parametrize("axis", [0, -1])
def test_many_weights_are_copied_by_one_node(device_backend, dtype, axis):
    shapes = [(3, 5), (0, 4), (701, 12), (2, 4100), (67001,)] + [(4,)] * 30
    random, like = np.random.default_rng(0), np.zeros((), dtype)
    parts = [[random.normal(size=shape).astype(wide_type(dtype)) for _ in range(3)] for shape in shapes]
    joined = [np.concatenate(three, axis).astype(dtype) for three in parts]
    narrowed = [part.astype(dtype) for three in parts for part in three]
    for shift in (0, 1):
        check(device_backend, "Narrow", [x for three in parts for x in (like, three[0])], narrowed[::3], shift=shift)
        inputs = [x for three in parts for x in (like, *three)]
        check(device_backend, "JoinThree", inputs, joined, shift=shift, axis=axis)
        check(device_backend, "SplitThree", joined, narrowed, shift=shift, axis=axis)


@pytest.mark.parametrize("device_backend", ["cpu"], indirect=True)
@pytest.mark.parametrize("choice", ["baseline", "avx2"])
def test_lesser_instruction_sets(device_backend, choice):
    """Each has tiles of its own size, and is chosen at load time."""
    selection = "test_linear and cpu and not float16 and not indexed"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", selection]
    environment = {**os.environ, "ORT_OPS_CPU_ISA": choice}
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
