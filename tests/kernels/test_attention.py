"""The attention kernels against the NumPy reference, over sizes and masks that reach each of their paths."""

from functools import lru_cache

import numpy as np
import pytest

import ort_ops
from ort_ops.ir import dtypes
from ort_ops.ops.attention import BIASED_ATTENTION_GRAD, FUSED_ATTENTION, FUSED_ATTENTION_GRAD
from ort_ops.ops.attention_spans import ATTENTION_SPANS
from ort_ops.ops.seeded_dropout import draw_keys
from tests.support import TOLERANCE, assert_close, is_float, open_session, run

PRECISIONS = {**TOLERANCE, "tf32": 4e-3}
LOWEST, SCALE = float(np.finfo(np.float32).min), 0.25
BATCH, HEADS = 2, 4
# Queries, keys, the size of a head of Q and K, and that of V.
SIZES = [(1, 1, 8, 8), (70, 70, 32, 32), (33, 290, 24, 40), (9, 5, 5, 3)]
MORE_SIZES = [
    (128, 128, 32, 32),
    (257, 257, 64, 64),
    (200, 131, 128, 128),
    (65, 65, 80, 80),
    (40, 40, 136, 136),
    (130, 70, 26, 26),
]


def masks(queries, keys, random):
    """Each as a bias, by name."""
    query, key = np.arange(queries)[None, None, :, None], np.arange(keys)[None, None, None, :]
    lengths = np.array([keys, keys // 3 + 1])[:, None, None, None]
    left_padded = (key <= query) & (key >= keys - lengths)  # leaves rows with no key
    return {
        "causal": np.where(key <= query, 0, LOWEST),
        "padded": np.where(key < lengths, 0, -np.inf),
        "window": np.where(abs(key - query * keys // queries) < 20, 0, LOWEST),
        "lowest-rows": np.where(left_padded, 0, LOWEST),
        "infinite-rows": np.where(left_padded, 0, -np.inf),
        "holes": np.where(random.random((BATCH, HEADS, queries, keys)) < 0.5, 0, LOWEST),
        "smooth": random.normal(size=(1, HEADS, queries, keys)) + np.where(key <= query + 70, 0, LOWEST),
        "by-query": random.normal(size=(BATCH, 1, queries, 1)),
    }


def attributes(precision, kv_heads=HEADS, guarded=1, dropout=0.0):
    chosen = {"heads": HEADS, "kv_heads": kv_heads, "scale": SCALE, "guarded": guarded, "dropout": dropout}
    return {**chosen, "tf32": int(precision == "tf32"), "keys": draw_keys(1, 2)}


def float_type(precision):
    return dtypes.parse("float32" if precision == "tf32" else precision)


@lru_cache(maxsize=3)  # each CUDA session holds memory
def both_passes(backend, precision, names, **options):
    g, dtype, settings = ort_ops.Builder(), float_type(precision), attributes(precision, **options)
    kinds = {"Bias": (dtypes.wide(dtype), 4), "Blanks": ("uint8", 4), "Step": ("int64", 0)}
    given = {name: g.input(name, kind, [None] * rank) for name in names for kind, rank in [kinds.get(name, (dtype, 3))]}
    inputs = [given.get(port.name) for port in FUSED_ATTENTION.inputs[:5]]
    inputs += [ATTENTION_SPANS(*inputs[3:])[0] if "Bias" in given else None, given.get("Step")]
    out, stats = FUSED_ATTENTION(*inputs, **settings)
    d_q, d_k, d_v = FUSED_ATTENTION_GRAD(given["dOut"], out, stats, *inputs, **settings)
    return open_session(g.model(Out=out, dQ=d_q, dK=d_k, dV=d_v), backend)


def compare(backend, precision, arrays, label, **options):
    dtype = float_type(precision)
    types = {"Bias": dtypes.wide(dtype).numpy(), "Blanks": np.uint8, "Step": np.int64}
    feeds = {name: array.astype(types.get(name, dtype.numpy())) for name, array in arrays.items()}
    exact = {name: array.astype(np.float64) if is_float(array) else array for name, array in feeds.items()}
    inputs, settings = (
        [exact.get(port.name) for port in FUSED_ATTENTION.inputs],
        attributes(precision, **options),
    )
    with np.errstate(all="ignore"):
        out, stats = FUSED_ATTENTION.reference(*inputs, **settings)
        expected = [out, *FUSED_ATTENTION_GRAD.reference(exact["dOut"], out, stats, *inputs, **settings)]
    session = both_passes(backend, precision, tuple(feeds), **options)
    found = run(session, feeds)
    for (name, actual), wanted in zip(found.items(), expected, strict=True):
        if np.abs(wanted).max(initial=0) < 1e-9:  # a single key's gradient: the difference of two equal numbers
            actual, wanted = actual.astype(np.float64) + 1, wanted + 1
        assert_close(actual, wanted, PRECISIONS[precision], f"{name} of {label}")
    assert all(again.tobytes() == found[name].tobytes() for name, again in run(session, feeds).items())


def operands(random, queries, keys, size, value_size, kv_heads=HEADS):
    shapes = {
        "Q": (queries, HEADS * size),
        "K": (keys, kv_heads * size),
        "V": (keys, kv_heads * value_size),
        "dOut": (queries, HEADS * value_size),
    }
    return {name: random.normal(size=(BATCH, *shape)) for name, shape in shapes.items()}


each_precision = pytest.mark.parametrize(
    ("device_backend", "precision"),
    [*(("cpu", name) for name in TOLERANCE), *(("cuda", name) for name in PRECISIONS)],  # the CPU has no TF32
    indirect=["device_backend"],
)


def sizes_for(backend, precision):
    return SIZES + MORE_SIZES if backend == "cuda" else SIZES if precision == "float32" else SIZES[-1:]


@each_precision
def test_each_mask_at_each_size(device_backend, precision):
    random = np.random.default_rng(0)
    for sizes in sizes_for(device_backend, precision):
        arrays = operands(random, *sizes)
        compare(device_backend, precision, arrays, sizes)
        for name, bias in masks(*sizes[:2], random).items():
            compare(device_backend, precision, {**arrays, "Bias": bias}, (name, sizes))


@each_precision
def test_packed_and_grouped_heads_with_blanks(device_backend, precision):
    random = np.random.default_rng(1)
    for length, _, size, _ in sizes_for(device_backend, precision):
        arrays = operands(random, length, length, size, size, kv_heads=2)
        packed = {"Q": np.concatenate([arrays[name] for name in "QKV"], 2), "dOut": arrays["dOut"]}
        found = masks(length, length, random)
        for bias in (found["window"], found["lowest-rows"], np.maximum(found["holes"], -1)):
            compare(device_backend, precision, {**packed, "Bias": bias, "Blanks": bias < 0}, length, kv_heads=2)


@each_precision
def test_dropout(device_backend, precision):
    random = np.random.default_rng(6)
    for sizes in sizes_for(device_backend, precision)[-7:]:
        arrays, found = {**operands(random, *sizes, kv_heads=2), "Step": np.array(7)}, masks(*sizes[:2], random)
        for name in ("causal", "smooth"):
            compare(device_backend, precision, {**arrays, "Bias": found[name]}, (name, sizes), kv_heads=2, dropout=0.25)


@each_precision
def test_empty_tensors(device_backend, precision):
    for sizes in [(0, 3, 8, 8), (3, 0, 8, 8), (3, 3, 0, 8), (3, 3, 8, 0)]:
        arrays = {**operands(np.random.default_rng(2), *sizes), "Bias": np.zeros((1, 1, *sizes[:2]))}
        compare(device_backend, precision, arrays, sizes, guarded=0)


@each_precision
def test_a_row_without_keys_gives_nan_unless_guarded(device_backend, precision):
    arrays = operands(np.random.default_rng(3), 3, 5, 8, 8)
    bias = np.zeros((BATCH, 1, 3, 5))
    bias[1, 0, 1] = -np.inf
    compare(device_backend, precision, {**arrays, "Bias": bias}, "unguarded", guarded=0)


@pytest.mark.parametrize("guarded", [0, 1])
@each_precision
def test_nan_in_a_query_reaches_the_gradients(device_backend, precision, guarded):
    arrays = operands(np.random.default_rng(4), 3, 5, 8, 8)
    arrays["Q"][1, 2, 9] = np.nan
    compare(device_backend, precision, arrays, "NaN", guarded=guarded)


def test_long_sequences_stay_accurate(device_backend):
    arrays = operands(np.random.default_rng(5), 2, 8000, 8, 8)
    arrays["V"] += 0.5  # so that rounding errors of one sign would add up
    compare(device_backend, "float32", arrays, "long")


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("sizes", [(49, 49, 32, 32), (130, 70, 64, 64), (9, 35, 5, 3)], ids=str)
def test_the_gradient_of_the_scores(sizes, precision, device_backend):
    random, dtype, settings = (
        np.random.default_rng(0),
        float_type(precision),
        attributes(precision, kv_heads=2, dropout=0.25),
    )
    arrays = {name: array.astype(dtype.numpy()) for name, array in operands(random, *sizes, kv_heads=2).items()}
    arrays |= {"Bias": masks(*sizes[:2], random)["smooth"].astype(dtypes.wide(dtype).numpy()), "Step": np.array(3)}
    g = ort_ops.Builder()
    given = {name: g.input(name, array.dtype, array.shape) for name, array in arrays.items()}
    inputs = [given.get(port.name) for port in FUSED_ATTENTION.inputs]
    d_scores = BIASED_ATTENTION_GRAD(given["dOut"], *FUSED_ATTENTION(*inputs, **settings), *inputs, **settings)[3]
    exact = {name: array.astype(np.float64) if is_float(array) else array for name, array in arrays.items()}
    inputs = [exact.get(port.name) for port in FUSED_ATTENTION.inputs]
    expected = BIASED_ATTENTION_GRAD.reference(
        exact["dOut"], *FUSED_ATTENTION.reference(*inputs, **settings), *inputs, **settings
    )
    assert_close(run(g.model(d=d_scores), arrays, device_backend)["d"], expected[3], PRECISIONS[precision])
