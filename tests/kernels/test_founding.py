"""The founding operators' kernels and the sums that they share, on shapes that reach every path, against float64."""

import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

from tests.kernels.harness import (
    FLOATS,
    BoundKernel,
    check,
    lengths_of,
    new_session,
    node_session,
    offsets_of,
    raises,
    randoms,
    run,
    wide,
)


@pytest.fixture
def device(device_backend):
    return device_backend


@pytest.fixture(params=FLOATS, ids=str)
def dtype(request):
    return request.param


def subsets(count):
    return [wanted for wanted in itertools.product([True, False], repeat=count) if any(wanted)]


def summed(terms, shape):
    """The terms summed down to a shape of their rank, and likewise their magnitudes."""
    axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return [np.asarray(values.sum(axes, keepdims=True)) for values in (terms, abs(terms))]


def added_by_row(terms, rows, count):
    flat = terms.reshape(len(terms), int(np.prod(terms.shape[1:])))
    places = (rows[:, None] * flat.shape[1] + np.arange(flat.shape[1])).ravel()
    shape = (count, *terms.shape[1:])
    return [np.bincount(places, values.ravel(), np.prod(shape)).reshape(shape) for values in (flat, abs(flat))]


ROWS = [(0, 3), (3, 0), (1, 1), (9001, 1), (5003, 2), (5003, 3), (5003, 4), (1500, 7), (999, 12), (301, 33), (130, 64)]
ROWS += [(77, 127), (77, 130), (41, 255), (33, 513), (19, 1024), (7, 4099), (3, 40001), (1, 300007), (5, 3, 7, 11)]
ROWS += [(3, 65536), (3, 65537)]  # the CPU sums a longer row in pieces


@pytest.mark.parametrize("shape", ROWS, ids=str)
def test_smooth_l1_loss(device, dtype, shape):
    x, y, inside, outside, d_out = randoms(dtype, shape, shape, shape, shape, (shape[0], 1))
    x, y = x / dtype.type(4), y / dtype.type(4)  # keeps the longest row's sum within float16
    for shift, weights in [(0, [None, None]), (0, [inside, outside]), (1, [inside, None]), (0, [None, outside])]:
        w_in, w_out = (1.0 if weight is None else wide(weight) for weight in weights)
        diff = w_in * (wide(x) - wide(y))
        terms = w_out * np.where(abs(diff) < 1 / 2.25, 0.5 * (1.5 * diff) ** 2, abs(diff) - 0.5 / 2.25)
        out = [values.reshape(-1, 1) for values in summed(terms, (0,) + (1,) * (len(shape) - 1))]
        dx = wide(d_out).reshape(-1, *[1] * (len(shape) - 1)) * w_out * w_in * np.clip(2.25 * diff, -1, 1)
        for wanted in subsets(2):
            options = {"wanted": wanted, "shift": shift, "sigma": 1.5}
            if wanted[0]:
                check(device, "SmoothL1Loss", [x, y, *weights], [out, (diff, abs(diff))], **options)
            check(device, "SmoothL1LossGrad", [d_out, x, y, *weights], [(dx, abs(dx)), (-dx, abs(dx))], **options)


def test_infinite_sigma_is_plain_l1(device, dtype):
    x = np.array([[-2], [0], [0.5], [np.nan], [np.inf]], dtype)
    (out,) = run(device, "SmoothL1Loss", [x, np.zeros_like(x)], [x.shape], sigma=np.inf)
    (dx,) = run(device, "SmoothL1LossGrad", [np.ones_like(x), x, np.zeros_like(x)], [x.shape], sigma=np.inf)
    np.testing.assert_array_equal(wide(out), abs(wide(x)))
    np.testing.assert_array_equal(wide(dx), np.sign(wide(x)))


@pytest.mark.parametrize("shape", [(0, 1), (), (7, 1), (4096, 1), (70001, 1)], ids=str)
@pytest.mark.parametrize("shift", [0, 1])
def test_modified_huber_loss(device, dtype, shape, shift):
    x, coin, d_out = randoms(dtype, shape, shape, shape)
    sign = np.where(wide(coin) > 0, 1.0, -1.0)
    v = wide(x) * sign
    out = np.where(v < -1, -4 * v, np.maximum(1 - v, 0) ** 2)
    dx = wide(d_out) * sign * -2 * np.clip(1 - v, 0, 2)
    for y in (np.asarray(sign > 0, dtype), np.asarray(sign > 0, np.int64)):
        for wanted in [(True, True), (True, False)]:
            check(device, "ModifiedHuberLoss", [x, y], [(out, out), (v, 0)], wanted, shift=shift)
        check(device, "ModifiedHuberLossGrad", [d_out, x, y], [(dx, abs(dx))], shift=shift)


PRE_N_POST = [
    (1, 1, 1),
    (3, 5, 7),
    (1, 9001, 3),
    (1, 37, 1031),
    (1, 1, 70001),
    (2, 9000, 1),
    (4, 9001, 1),
    (3, 1500, 4),
]
PRE_N_POST += [(5, 401, 13), (2, 3, 9001), (2, 2, 70001), (9, 7, 300), (16, 3, 1024), (33, 2, 2051), (200, 384, 1)]
PRE_N_POST += [(1100, 131, 1), (300, 1025, 1), (40001, 3, 1), (20000, 4, 2), (3001, 5, 9), (70, 33, 49), (2, 300001, 1)]
PRE_N_POST += [(1030, 2, 521), (2051, 87, 3), (1, 3, 65536), (1, 3, 65537), (1, 12, 257 * 257)]
BROADCASTS = [(shape, (1, shape[1], 1)) for shape in PRE_N_POST] + [
    ((2001, 4, 3), (2001, 1, 3)),
    ((37, 50, 64), (37, 1, 64)),
    ((5, 701, 33), (5, 1, 33)),
    ((3, 2, 2049), (3, 1, 2049)),
    ((7, 9, 11, 13), (7, 1, 11, 1)),
    ((3, 4, 5, 1025), (3, 1, 5, 1)),
    ((7, 9, 11, 13), (1, 9, 1, 13)),
    ((2, 3, 2, 3, 2, 3, 2, 3, 2, 3), (1, 3, 1, 3, 1, 3, 1, 3, 1, 3)),
    ((301, 67), (301, 67)),
    ((0, 5, 3), (1, 5, 1)),
    ((4, 0, 3), (1, 0, 1)),
    ((), ()),
]
BOTH_SIDES = [((301, 1), (1, 67)), ((5, 1, 7, 1, 9), (1, 6, 1, 8, 9)), ((1, 65, 1), (33, 65, 17)), ((0, 1), (1, 3))]


def check_products(device, dtype, x_shape, y_shape, shift):
    x, y, d_out = randoms(dtype, x_shape, y_shape, np.broadcast_shapes(x_shape, y_shape))
    out = np.asarray(wide(x) * wide(y))
    check(device, "ElementwiseMul", [x, y], [(out, 0 if dtype.itemsize > 2 else abs(out))], shift=shift)
    gradients = [summed(wide(d_out) * wide(y), x_shape), summed(wide(d_out) * wide(x), y_shape)]
    for wanted in subsets(2):
        check(device, "ElementwiseMulGrad", [d_out, x, y], gradients, wanted, shift=shift)


def check_sum_to_shape(device, dtype, large, small, shift):
    (x,) = randoms(dtype, large)
    check(device, "SumToShape", [x, np.array(small, np.int64)], [summed(wide(x), small)], shift=shift)


@pytest.mark.parametrize(("x_shape", "y_shape"), BROADCASTS + BOTH_SIDES, ids=str)
@pytest.mark.parametrize("shift", [0, 1])
def test_elementwise_mul(device, dtype, x_shape, y_shape, shift):
    check_products(device, dtype, x_shape, y_shape, shift)


@pytest.mark.parametrize(("large", "small"), BROADCASTS, ids=str)
@pytest.mark.parametrize("shift", [0, 1])
def test_sum_to_shape(device, dtype, large, small, shift):
    check_sum_to_shape(device, dtype, large, small, shift)


def test_random_broadcasts(device, dtype):
    generator = np.random.default_rng(dtype.num)
    for _ in range(60):
        shares = generator.dirichlet([0.6] * generator.integers(1, 6))
        large = tuple(int(size) for size in generator.uniform(100, 200000) ** shares)
        small = tuple(size if generator.random() < 0.5 else 1 for size in large)
        check_products(device, dtype, large, small, 0)
        check_sum_to_shape(device, dtype, large, small, 0)


def check_sequences(device, dtype, lengths, row_shape, shift=0):
    offsets, owners = offsets_of(lengths), np.repeat(np.arange(len(lengths)), lengths)
    x, d_out = randoms(dtype, (len(lengths), *row_shape), (len(owners), *row_shape))
    for y in (None, np.zeros((len(owners), 0), np.bool_)):
        (out,) = run(device, "SequenceExpand", [x, offsets, y], [d_out.shape], shift=shift)
        assert out.tobytes() == x[owners].tobytes()
    dx = added_by_row(wide(d_out), owners, len(lengths))
    check(device, "SequenceExpandGrad", [d_out, offsets], [dx], shift=shift)


@pytest.mark.parametrize("kind", ["even", "ones", "giant", "skewed", "sparse", "geometric"])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 9, 40, 129, 255, 256, 1031, 2056])
def test_sequences(device, dtype, kind, width):
    check_sequences(device, dtype, lengths_of(kind, max(150000 // width, 330)), (width,), shift=int(kind == "skewed"))


@pytest.mark.parametrize(("lengths", "width"), [([2, 0, 3], 40001), ([3, 5000, 1, 0, 900, 70] * 9, 129)])
def test_large_sequences(device, lengths, width):
    check_sequences(device, FLOATS[2], np.array(lengths), (width,))


@pytest.mark.parametrize("kind", ["even", "skewed", "sparse"])
def test_millions_of_scalar_rows(device, kind):
    lengths = lengths_of(kind, 9_000_001)
    (x,) = randoms(FLOATS[2], (len(lengths),))
    (out,) = run(device, "SequenceExpand", [x, offsets_of(lengths), None], [(lengths.sum(),)])
    assert out.tobytes() == np.repeat(x, lengths).tobytes()


@pytest.mark.parametrize("lengths", [[], [0], [0, 0, 0], [0, 2, 0], [0] * 70000 + [5] + [0] * 70000], ids=len)
@pytest.mark.parametrize("row_shape", [(), (0,), (2, 5)], ids=str)
def test_empty_sequences(device, lengths, row_shape):
    check_sequences(device, FLOATS[0], np.array(lengths, np.int64), row_shape)


@pytest.mark.parametrize(
    ("shape", "rows"),
    [((0, 3), 4), ((0, 3), 0), ((5, 0), 2), ((1, 1), 1), ((512, 48), 3052), ((20000, 5), 4), ((300001,), 70000)],
    ids=str,
)
@pytest.mark.parametrize("shift", [0, 1])
def test_index_add(device, dtype, shape, rows, shift):
    (updates,) = randoms(dtype, shape)
    indices = np.random.default_rng(2).integers(-rows, max(rows, 1), shape[0])
    expected = added_by_row(wide(updates), indices % max(rows, 1), rows)
    check(device, "IndexAdd", [updates, indices, np.array(rows)], [expected], shift=shift)


def test_outputs_too_large_for_the_cache(device):
    """From 32 MiB on, the CPU writes past the cache. CUDA reads Y from a table of whole packs."""
    x, y = randoms(np.float16, (4100, 4099), (4099,))
    (out,) = run(device, "ElementwiseMul", [x, y], [x.shape], shift=1)
    assert np.array_equal(out.view(np.uint16), (x * y).view(np.uint16))
    (out,) = run(device, "SequenceExpand", [x[:3], offsets_of([7, 4000, 93])], [x.shape], shift=1)
    assert out.tobytes() == np.repeat(x[:3], [7, 4000, 93], axis=0).tobytes()


@pytest.mark.parametrize("half", FLOATS[2:], ids=str)
@pytest.mark.parametrize("factor", [1, 0.3, 1.5, 1e-3, -700])
def test_every_half_value_rounds_as_numpy_does(device, half, factor):
    x, y = np.arange(1 << 16, dtype=np.uint16).view(half), np.array(factor, half)
    (out,) = run(device, "ElementwiseMul", [x, y], [x.shape])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide(out), wide((x.astype(np.float32) * np.float32(y)).astype(half)))


def long_sums(device, terms, **options):
    """Each way to sum a million terms in each column."""
    count, width = terms.shape
    across = np.ascontiguousarray(terms.T)
    return [
        run(device, op, inputs, [shape], **options, **attributes)[0].ravel()
        for op, inputs, shape, attributes in [
            ("SumToShape", [terms, np.array([width])], (width,), {}),
            ("SumToShape", [across, np.array([width, 1])], (width, 1), {}),
            ("SmoothL1Loss", [across, np.zeros_like(across)], (width, 1), {"sigma": np.inf}),
            ("SequenceExpandGrad", [terms, np.array([0, count])], (1, width), {}),
            ("IndexAdd", [terms, np.zeros(count, np.int64), np.array(1)], (1, width), {}),
        ]
    ]


@pytest.mark.parametrize("width", [1, 3])
def test_long_sums_are_accurate(device, width):
    terms = np.full((1_000_000, width), 0.1, np.float32)  # equal terms round the same way every time
    for total in long_sums(device, terms):
        np.testing.assert_allclose(total, wide(terms).sum(0), rtol=1e-5)


def test_same_bits_on_every_run_and_thread_count(device):
    (terms,) = randoms(np.float32, (1_000_000, 3))
    first, *others = (np.concatenate(long_sums(device, terms, threads=threads)) for threads in (1, 1, 2, 5))
    for other in others:
        assert other.tobytes() == first.tobytes()


def test_nan_stays_in_its_own_sum(device, dtype):
    for width in (3, 255, 1031):
        x = np.ones((21, width), dtype)
        x[10] = np.nan
        expected = np.where(np.arange(21) == 10, np.nan, 0)
        (rows,) = run(device, "SumToShape", [x, np.array([21, 1])], [(21, 1)])
        (columns,) = run(device, "SumToShape", [np.ascontiguousarray(x.T), np.array([21])], [(21,)])
        (sequences,) = run(device, "SequenceExpandGrad", [x, np.arange(22)], [x.shape])
        for sums in (rows, columns, sequences):
            np.testing.assert_array_equal(wide(sums).reshape(21, -1).sum(1) * 0, expected)


def test_concurrent_runs(device):
    session = node_session(device, "SumToShape", ("float32", "int64"), (True,))
    feeds = [{"in0": x, "in1": np.array([67])} for x in randoms(np.float32, *[(9000, 67)] * 4)]
    alone = [session.run(None, feed)[0].tobytes() for feed in feeds]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda feed: session.run(None, feed)[0].tobytes(), feeds * 10)) == alone * 10


def test_chain_without_value_info(device):
    nodes = [
        helper.make_node("ElementwiseMul", ["x", "x"], ["square"], domain="ai.ort_ops"),
        helper.make_node("SmoothL1Loss", ["square", "x", "", "x"], ["loss", ""], domain="ai.ort_ops"),
        helper.make_node("Neg", ["loss"], ["out"]),
    ]
    (out,) = new_session(device, nodes, {"x": np.float64}, ["out"]).run(None, {"x": np.array([[2.0, 3.0]])})
    assert out.tolist() == [[-(2 * 1.5 + 3 * 5.5)]]


@pytest.mark.parametrize("op", ["SumToShape", "SequenceExpandGrad", "IndexAdd"])
@pytest.mark.parametrize("device_backend", ["cuda"], indirect=True)
def test_cuda_graph_replays_kernels_that_use_scratch(device_backend, op):
    first, second = randoms(np.float32, (9000, 67), (9000, 67))
    others = {
        "SumToShape": [np.array([1, 67])],
        "SequenceExpandGrad": [np.array([0, 9000])],
        "IndexAdd": [np.zeros(9000, np.int64), np.array(1)],
    }[op]
    capture = {"enable_cuda_graph": "1"}
    kernel = BoundKernel("cuda", op, [first, *others], [(1, 67)], provider_options=capture)
    for x in (first, second, first):
        kernel.inputs[0].write(x)
        assert kernel.run()[0].tobytes() == run("cuda", op, [x, *others], [(1, 67)])[0].tobytes()


@pytest.mark.parametrize(("label", "advice"), [(2, ""), (-1, " Convert labels of -1 and 1 with (Y + 1) / 2.")])
@pytest.mark.parametrize("label_type", [np.float32, np.int64])
def test_bad_labels(device, label, advice, label_type):
    x, y = np.ones(200001, np.float32), np.zeros(200001, label_type)
    y[[70003, 200000]] = label
    for op, inputs in [("ModifiedHuberLoss", [x, y]), ("ModifiedHuberLossGrad", [x, x, y])]:
        if device == "cpu":
            with raises(op, f"Y[70003] is {label}, but labels must be 0 or 1.{advice}"):
                run(device, op, inputs, [x.shape])
        else:
            assert np.flatnonzero(np.isnan(run(device, op, inputs, [x.shape])[0])).tolist() == [70003, 200000]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([1, 5, 9, 40000], "Offsets[0] is 1, but offsets must start at 0. Are these lengths?"),
        ([-(2**63), 5, 9, 40000], f"Offsets[0] is {-(2**63)}, but offsets must start at 0."),
        ([0, 30000, 1, 40000], "Offsets[2] is 1, but offsets must never decrease, and the one before is 30000."),
        ([0, -(2**63), 9, 40000], f"Offsets[1] is {-(2**63)}, but offsets must never decrease"),
        ([0, 5, 2**63 - 1, 40000], "Offsets[3] is 40000, but offsets must never decrease"),
        ([0, 5, 9, 2**40], f"Offsets[3] is {2**40}, but the last offset must equal the number of rows, 40000."),
        ([0, 5, 9, 10], "Offsets[3] is 10, but the last offset must equal the number of rows, 40000."),
    ],
)
@pytest.mark.parametrize("width", [1, 9])
def test_bad_offsets(device, offsets, message, width):
    x, y = randoms(np.float32, (3, width), (40000, width))
    for op, inputs, shape in [
        ("SequenceExpand", [x, np.array(offsets), y], y.shape),
        ("SequenceExpandGrad", [y, np.array(offsets)], x.shape),
    ]:
        if device == "cpu":
            with raises(op, message):
                run(device, op, inputs, [shape])
        else:
            is_nan = np.isnan(run(device, op, inputs, [shape])[0])
            assert is_nan.any() if "decrease" in message else is_nan.all()


@pytest.mark.parametrize("index", [4, -5, 2**63 - 1, -(2**63)])
def test_bad_indices(device, index):
    inputs = [np.ones((3, 2), np.float32), np.array([0, -4, index]), np.array(4)]
    if device == "cpu":
        with raises("IndexAdd", f"Indices[2] is {index}, but there are only 4 rows."):
            run(device, "IndexAdd", inputs, [(4, 2)])
    else:
        assert np.isnan(run(device, "IndexAdd", inputs, [(4, 2)])[0]).all()


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("SmoothL1Loss", [ones(4), ones(4)], {}, "X has shape [4], but needs rank 2 or more. Reshape [N] to [N, 1]."),
        ("SmoothL1Loss", [ones(4, 3), ones(4, 2)], {}, "Y has shape [4, 2], but needs X's shape, [4, 3]."),
        ("SmoothL1Loss", [ones(4, 3), ones(4, 3)], {"sigma": -1.0}, "sigma is -1, but must be greater than 0."),
        ("SmoothL1Loss", [ones(4, 3), ones(4, 3)], {"sigma": 2}, "sigma must be a float."),
        ("SmoothL1Loss", [ones(1, 1), np.ones((1, 1))], {}, "Y has type float64, but needs X's type, float32."),
        ("SmoothL1LossGrad", [ones(4), ones(4, 3), ones(4, 3)], {}, "dOut has shape [4], but needs"),
        ("ModifiedHuberLoss", [ones(1), np.ones(1, np.int32)], {}, "Y has type int32, but needs X's type"),
        ("ElementwiseMul", [ones(3), ones(2, 4)], {}, "X has shape [3], which does not line up with Y's shape"),
        ("ElementwiseMul", [ones(2, 4), ones(4)], {"axis": 2**62}, "Y has shape [4], which does not line up"),
        ("ElementwiseMul", [ones(2, 4), ones(4)], {"axis": -2}, "Y has shape [4], which does not line up"),
        ("ElementwiseMulGrad", [ones(4), ones(2, 4), ones(4)], {}, "dOut has shape [4], but needs"),
        ("SequenceExpand", [ones(), np.array([0])], {}, "X has shape [], but needs rank 1 or more."),
        ("SequenceExpand", [ones(1), np.zeros((2, 2), np.int64)], {}, "Offsets has shape [2, 2], but needs rank 1."),
        ("SequenceExpand", [ones(4), np.arange(4)], {}, "X has 4 rows, so Offsets needs 5 entries, but has 4."),
        ("SequenceExpand", [ones(1), np.array([0, 1], np.int32)], {}, "Offsets has type int32, but needs int64."),
        ("SequenceExpand", [ones(2), np.array([0, 3, 1])], {}, "Offsets[2] is 1, but offsets must never decrease"),
        ("SequenceExpand", [ones(1, 8), np.array([0, 2**62])], {}, f"A tensor of shape [{2**62}, 8] is too large."),
        pytest.param("SequenceExpand", [ones(1), np.array([0, 2**50])], {}, "", id="out_of_memory"),
        ("SequenceExpandGrad", [ones(0), np.arange(0)], {}, "Offsets"),
        ("SumToShape", [ones(2, 3), np.array([4])], {}, "X has shape [2, 3], which Shape, [4], does not broadcast to."),
        ("SumToShape", [ones(3), np.array([1, 3])], {}, "X has shape [3], which Shape, [1, 3], does not broadcast to."),
        ("IndexAdd", [ones(2), np.arange(3), np.array(4)], {}, "Updates has 2 rows"),
        ("IndexAdd", [ones(2), np.arange(2), np.array(-1)], {}, "Rows is -1"),
        ("IndexAdd", [ones(2), np.arange(2), np.array(2**63 - 1)], {}, "A tensor of shape"),
    ],
)
def test_mistakes_raise(device, op, inputs, attributes, message):
    types = tuple(array.dtype.name for array in inputs)
    with raises(op, message):
        session = node_session(device, op, types, (True,), tuple(attributes.items()))
        session.run(None, {f"in{i}": array for i, array in enumerate(inputs)})


@pytest.mark.parametrize("device_backend", ["cpu"], indirect=True)
def test_baseline_instruction_set(device_backend):
    """The other tests use the best instructions that this processor has. The choice is made at load time."""
    selection = "cpu and not cuda and not float64 and not baseline and not random and not mistakes"
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", __file__, "-k", selection]
    environment = {**os.environ, "ORT_OPS_CPU_ISA": "baseline"}
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
