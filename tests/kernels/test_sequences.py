"""The kernels of SequencePool, SequenceSoftmax and SequenceRepeat, on lengths and widths that reach every path."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import ort_ops
from ort_ops import ops
from ort_ops.ops.sequence_pool import SEQUENCE_MAX_GRAD, SEQUENCE_POOL, SEQUENCE_POOL_GRAD
from ort_ops.ops.sequence_repeat import SEQUENCE_REPEAT, SEQUENCE_REPEAT_GRAD
from ort_ops.ops.sequence_softmax import SEQUENCE_SOFTMAX, SEQUENCE_SOFTMAX_GRAD
from tests import support
from tests.kernels.harness import (
    FLOATS,
    BoundKernel,
    check,
    lengths_of,
    node_session,
    offsets_of,
    raises,
    randoms,
    run,
    wide,
)

KINDS = ["even", "ones", "giant", "skewed", "sparse", "geometric"]
WIDTHS = [1, 2, 3, 8, 17, 33, 40, 41, 72, 257, 264]
LINEAR_MODES = ["sum", "mean", "sqrt", "first", "last"]


@pytest.fixture
def device(device_backend):
    return device_backend


def check_pool(device, dtype, offsets, width, modes=(*LINEAR_MODES, "max"), **options):
    x, d_out = randoms(dtype, (offsets[-1], width), (len(offsets) - 1, width))
    rows, exact = np.array(len(x)), wide(x)
    for mode in modes:
        expected = [SEQUENCE_POOL.reference(each, offsets, mode, 0.5)[0] for each in (exact, abs(exact))]
        check(device, "SequencePool", [x, offsets], [expected], mode=mode, pad_value=0.5, **options)
        if mode == "max":
            (dx,) = SEQUENCE_MAX_GRAD.reference(wide(d_out), exact, offsets)
            check(device, "SequenceMaxGrad", [d_out, x, offsets], [(dx, 0)], **options)
        else:
            (dx,) = SEQUENCE_POOL_GRAD.reference(wide(d_out), offsets, rows, mode)
            check(device, "SequencePoolGrad", [d_out, offsets, rows], [(dx, abs(dx))], mode=mode, **options)


def check_softmax(device, dtype, offsets, width, **options):
    x, d_out = randoms(dtype, *[(offsets[-1], width)] * 2)
    (out,) = SEQUENCE_SOFTMAX.reference(wide(x), offsets)
    check(device, "SequenceSoftmax", [x, offsets], [(out, out)], **options)
    shares = out.astype(dtype)
    (dx,) = SEQUENCE_SOFTMAX_GRAD.reference(wide(d_out), wide(shares), offsets)
    check(device, "SequenceSoftmaxGrad", [d_out, shares, offsets], [(dx, 2 * out)], **options)


def check_repeat(device, dtype, offsets, width, repeats, **options):
    (x,), rows = randoms(dtype, (offsets[-1], width)), np.array(offsets[-1])
    out, out_offsets = SEQUENCE_REPEAT.reference(x, offsets, repeats)
    assert run(device, "SequenceRepeat", [x, offsets, repeats], [out.shape], **options)[0].tobytes() == out.tobytes()
    session = node_session(device, "SequenceRepeat", ("float32", "int64", "int64"), (True, True))
    feeds = {"in0": np.zeros((rows, 0), np.float32), "in1": offsets, "in2": repeats}
    np.testing.assert_array_equal(session.run(None, feeds)[1], out_offsets, strict=True)
    (d_out,) = randoms(dtype, out.shape)
    dx = [SEQUENCE_REPEAT_GRAD.reference(each, offsets, repeats, rows)[0] for each in (wide(d_out), abs(wide(d_out)))]
    check(device, "SequenceRepeatGrad", [d_out, offsets, repeats, rows], [dx], **options)


def check_all(device, dtype, lengths, width, **options):
    offsets = offsets_of(lengths)
    check_pool(device, dtype, offsets, width, **options)
    check_softmax(device, dtype, offsets, width, **options)
    for repeats in (np.array(2), (np.arange(len(lengths)) + 3) % 4):
        check_repeat(device, dtype, offsets, width, repeats, **options)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("device_backend", "width"),
    [*(("cpu", width) for width in (1, 3, 257)), *(("cuda", width) for width in WIDTHS)],
    indirect=["device_backend"],
)
def test_lengths_and_widths(device, kind, width):
    """The types take turns. On the CPU a block holds 32,768 values, and on CUDA a long sequence has 32 tiles."""
    turn = KINDS.index(kind) + WIDTHS.index(width)
    rows = 70_000 // min(width, 256) if device == "cpu" else max(600_000 // width, 9000)
    check_all(device, FLOATS[turn % 4], lengths_of(kind, rows), width, shift=int(turn % 5 == 0))


@pytest.mark.parametrize("lengths", [[], [0], [0, 2, 0], [0] * 9000 + [5] + [0] * 9000], ids=len)
@pytest.mark.parametrize("width", [0, 3])
def test_empty_sequences(device, lengths, width):
    check_all(device, FLOATS[0], np.array(lengths, np.int64), width)


@pytest.mark.parametrize("dtype", FLOATS)
def test_scalar_rows_that_end_around_the_edges_of_windows(device, dtype):
    """The CPU writes 8 KiB at a time, and 65,536 values in a task. Empty sequences lie on those edges too."""
    ends = [[-17, -1, -1, 0, 0, 0, 1, 17], [0], [-1, 1], [], [-16, 16]]
    near_edges = [4096 * edge + shift for edge in range(1, 34) for shift in ends[edge % 5]]
    check_pool(device, dtype, np.array([0, 0, *near_edges, 4096 * 34, 4096 * 34]), 1, LINEAR_MODES)


@pytest.mark.parametrize(("longest", "width"), [(5, 1), (19, 1), (5, 9)])
def test_nan_wins_from_every_place_in_a_short_sequence(device, longest, width):
    rows = [np.where(np.arange(n) == place, np.nan, 1) for n in range(1, longest + 1) for place in range(n)]
    x = np.repeat(np.concatenate(rows, dtype=np.float32)[:, None], width, axis=1)
    offsets, d_out = offsets_of(np.array([len(row) for row in rows])), np.ones((len(rows), width), np.float32)
    assert np.isnan(run(device, "SequencePool", [x, offsets], [d_out.shape], mode="max")[0]).all()
    np.testing.assert_array_equal(run(device, "SequenceMaxGrad", [d_out, x, offsets], [x.shape])[0], np.isnan(x))


def test_every_mode_by_hand_and_without_rows(backend):
    """One session for all, since the decompositions are slow to build."""
    g = ort_ops.Builder()
    x, bounds = g.input("x", "float64", [None]), g.input("offsets", "int64", [None])
    expected = {"sum": 12, "mean": 3, "sqrt": 6, "first": 1, "last": 2, "max": 5}
    pooled = {mode: ops.sequence_pool(x, bounds, mode=mode, pad_value=7) for mode in expected}
    model = g.model(**pooled, softmax=ops.sequence_softmax(x, bounds), repeat=ops.sequence_repeat(x, bounds, 0)[0])
    session = support.open_session(model, backend)
    for rows, offsets in [([1, 5, 4, 2], [0, 0, 4]), ([], [0, 0]), ([], [0])]:
        found = support.run(session, {"x": wide(rows), "offsets": np.array(offsets)})
        for mode, value in expected.items():
            assert found[mode].tolist() == [7, value][: len(offsets) - 1]
        assert (len(found["softmax"]), len(found["repeat"])) == (len(rows), 0)


@pytest.mark.parametrize(("width", "length"), [(1, 70_001), (8, 20_001), (33, 10_001)])
def test_special_values_anywhere_in_a_long_sequence(device, width, length):
    """Each sequence has its own, far from its start: ties, NaN, infinity, a huge score, and nothing but -inf."""
    x = np.tile(randoms(np.float32, (length, width))[0], (6, 1, 1))
    for sequence, value in enumerate([3, np.nan, np.inf, 1e30]):
        x[sequence, [length // 2, length // 2 + 1, -1], 0] = value
    x[4, :-1], x[5] = -np.inf, -np.inf
    x, offsets, d_out = x.reshape(-1, width), np.arange(7) * length, np.ones((6, width), np.float32)
    for operator, inputs, attributes in [
        (SEQUENCE_POOL, [x, offsets], {"mode": "max", "pad_value": 0.0}),
        (SEQUENCE_MAX_GRAD, [d_out, x, offsets], {}),
        (SEQUENCE_SOFTMAX, [x, offsets], {}),
    ]:
        with np.errstate(invalid="ignore"):
            (expected,) = operator.reference(*map(wide, inputs[:-1]), offsets, **attributes)
        (actual,) = run(device, operator.name, inputs, [expected.shape], **attributes)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, err_msg=operator.name)


@pytest.mark.parametrize("width", [1, 2])
def test_a_million_terms_are_accurate(device, width):
    count = 1_000_000
    terms, offsets = np.full((count, width), 0.1, np.float32), np.array([0, count])  # equal terms round the same way
    scores = terms * (np.arange(count) % 2)[:, None].astype(np.float32)
    for op, inputs, shape, expected in [
        ("SequencePool", [terms, offsets], (1, width), 0.1 * count),
        ("SequenceSoftmax", [scores, offsets], terms.shape, np.exp(wide(scores)) / np.exp(wide(scores)).sum(0)),
        ("SequenceSoftmaxGrad", [terms, terms, offsets], terms.shape, 0.1 * (0.1 - 0.01 * count)),
        ("SequenceRepeatGrad", [terms, np.array([0, 1]), np.array(count), np.array(1)], (1, width), 0.1 * count),
    ]:
        np.testing.assert_allclose(run(device, op, inputs, [shape])[0], expected, rtol=1e-5, err_msg=op)


@pytest.mark.parametrize("device_backend", ["cuda"], indirect=True)
@pytest.mark.parametrize(("kind", "width"), [("even", 1), ("giant", 33)])
def test_large_sums_are_spread_by_tiles(device, kind, width):
    check_pool(device, FLOATS[2], offsets_of(lengths_of(kind, 1_200_000 // width)), width, ["sum", "mean"])


def test_many_copies(device):
    check_repeat(device, FLOATS[0], np.array([0, 3, 3, 10]), 5, np.array(70))


def test_half_sums_are_divided_before_they_are_rounded(device):
    x = np.full((1000, 1), ml_dtypes.finfo(np.float16).max)
    assert run(device, "SequencePool", [x, np.array([0, 1000])], [(1, 1)], mode="mean")[0] == x[0]


def every_operator(offsets, rows, width):
    """The name, inputs, output shape and attributes of each kernel that needs no size from the GPU."""
    x, pooled = randoms(np.float32, (rows, width), (len(offsets) - 1, width))
    return [
        *(("SequencePool", [x, offsets], pooled.shape, {"mode": mode}) for mode in ("mean", "max", "last")),
        ("SequencePoolGrad", [pooled, offsets, np.array(rows)], x.shape, {"mode": "first"}),
        ("SequenceMaxGrad", [pooled, x, offsets], x.shape, {}),
        ("SequenceSoftmax", [x, offsets], x.shape, {}),
        ("SequenceSoftmaxGrad", [x, x, offsets], x.shape, {}),
        ("SequenceRepeatGrad", [x, offsets, np.array(1), np.array(rows)], x.shape, {}),
    ]


def test_same_bits_on_every_run_and_thread_count(device):
    offsets = offsets_of(lengths_of("geometric", 100_000))
    for op, inputs, shape, attributes in every_operator(offsets, offsets[-1], 3):
        results = {
            run(device, op, inputs, [shape], threads=threads, **attributes)[0].tobytes() for threads in (1, 2, 5)
        }
        assert len(results) == 1, op


def test_concurrent_runs_with_tiles_of_different_sizes(device):
    """On CUDA these share a kernel, and each asks for another amount of shared memory, beyond 32 KiB."""
    inputs = randoms(np.float32, *((9, width) for width in (32, 35, 37, 40)))
    kernels = [BoundKernel(device, "SequencePool", [x, np.array([0, 9])], [x[:1].shape], mode="max") for x in inputs]

    def run_often(kernel):
        for _ in range(500):
            kernel.session.run_with_iobinding(kernel.binding)

    with ThreadPoolExecutor(len(kernels)) as pool:
        list(pool.map(run_often, kernels))
    for x, kernel in zip(inputs, kernels, strict=True):
        np.testing.assert_array_equal(kernel.outputs[0].read()[0], x.max(0))


@pytest.mark.parametrize("device_backend", ["cuda"], indirect=True)
def test_cuda_graph_replays_with_other_lengths(device_backend):
    first, second = np.array([0, 5, 300, 9000]), np.array([0, 8000, 8000, 9000])
    for op, inputs, shape, attributes in every_operator(first, 9000, 33):
        capture, position = {"enable_cuda_graph": "1"}, [each is first for each in inputs].index(True)
        kernel = BoundKernel("cuda", op, inputs, [shape], provider_options=capture, **attributes)
        for inputs[position] in (first, second, first):
            kernel.inputs[position].write(inputs[position])
            assert kernel.run()[0].tobytes() == run("cuda", op, inputs, [shape], **attributes)[0].tobytes(), op


@pytest.mark.parametrize(
    "offsets",
    [
        [1, 5, 9, 20000],
        [-(2**63), 5, 9, 20000],
        [0, 15000, 1, 20000],
        [0, -(2**63), 9, 20000],
        [0, 5, 2**63 - 1, 20000],
        [0, 5, 9, 2**40],
        [0, 5, 9, 10],
        [0, *range(0, 9000, 3), 8990, *range(9000, 20001, 4)],
        [0, *np.random.default_rng(0).integers(-99, 30000, 500), 20000],
    ],
    ids=lambda offsets: "_".join(map(str, offsets[:4])),
)
@pytest.mark.parametrize(
    ("device_backend", "width"), [("cpu", 1), ("cuda", 1), ("cuda", 44)], indirect=["device_backend"]
)
def test_bad_offsets(device, offsets, width):
    offsets = np.array(offsets)
    repeat = ("SequenceRepeat", [np.ones((20000, width), np.float32), offsets, np.array(3)], (20000, width), {})
    for op, inputs, shape, attributes in [*every_operator(offsets, 20000, width), repeat]:
        if device == "cpu":
            with raises(op, "Offsets["):
                run(device, op, inputs, [shape], **attributes)
        else:
            is_nan = np.isnan(run(device, op, inputs, [shape], **attributes)[0])
            assert is_nan.any() if (offsets[0], offsets[-1]) == (0, 20000) else is_nan.all(), op


@pytest.mark.parametrize("bad", [-1, -(2**63), 2**52, 2**63 - 1])
def test_bad_repeats(device, bad):
    x, offsets, repeats = np.ones(6000, np.float32), np.arange(3001) * 2, np.ones(3000, np.int64)
    repeats[2500] = bad
    for given, index in ((repeats, 2500), (np.array(bad), 0)):
        for op, more in (("SequenceRepeat", []), ("SequenceRepeatGrad", [np.array(6000)])):
            if device == "cpu":
                with raises(op, f"Repeats[{index}] is {bad:.0f}, "):
                    run(device, op, [x, offsets, given, *more], [x.shape])
            else:
                assert np.isnan(run(device, op, [x, offsets, given, *more], [x.shape])[0]).all()
