"""The row and activation kernels on shapes that reach every path in them, against the float64 references."""

from itertools import compress

import ml_dtypes
import numpy as np
import pytest

from ort_ops.ops.seeded_dropout import draw_keys
from tests.kernels.harness import FLOATS, BoundKernel, reference, typed

SHAPES = [(0, 4), (3, 1), (300, 2), (7, 10), (2, 3, 33), (37, 384), (5, 1029), (3, 4100), (2, 9001)]
# Only a GPU has other paths for these: several blocks, teams of each size, and several rows for each team.
GPU_SHAPES = [(70001, 4), (9000, 36), (1100, 131), (4099, 384), (1200, 768), (300, 2052), (270, 8192), (9, 50257)]
NOISE = np.random.default_rng(0).normal(size=100_003)


@pytest.fixture(params=FLOATS, ids=str)
def dtype(request):
    return request.param


def normal(shape, seed=0):
    return np.resize(NOISE[seed * 1000 :], shape)


def shapes(device):
    """Each shape, and by how many elements its tensors are misaligned."""
    return [*((shape, 0) for shape in SHAPES + GPU_SHAPES * (device == "cuda")), ((5, 40), 1)]


def run(device, op, dtype, inputs, shift=0, wanted=None, threads=2, **attributes):
    """The kernel's outputs and the reference's."""
    inputs = typed(op, dtype, inputs)
    expected = reference(op, inputs, **attributes)
    wanted = wanted or (True,) * len(expected)
    shapes = [value.shape if is_wanted else None for value, is_wanted in zip(expected, wanted, strict=True)]
    found = BoundKernel(device, op, inputs, shapes, shift, threads, **attributes).run()
    return list(compress(found, wanted)), list(compress(expected, wanted))


def check(device, op, dtype, inputs, *more, slack=30, **attributes):
    """Each output must be right but for its own rounding, and `slack` roundings of its largest entry when wide."""
    found, expected = run(device, op, dtype, inputs, *more, **attributes)
    for actual, wanted in zip(found, expected, strict=True):
        info, scale = ml_dtypes.finfo(actual.dtype), np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        noise = slack * scale * np.finfo(np.float64 if dtype == np.float64 else np.float32).eps
        label = f"{op} {np.shape(inputs[0])} {attributes}"
        atol = noise + float(info.smallest_subnormal)
        np.testing.assert_allclose(actual.astype(np.float64), wanted, float(info.eps), atol, err_msg=label)
    return found


@pytest.mark.parametrize("options", ["plain", "padded", "smoothed", "weighted"])
def test_cross_entropy(device_backend, dtype, options):
    for shape, shift in [each for each in shapes(device_backend) if each[0][-1] > 1]:
        x, classes = normal(shape) * 3 - 100, max(shape[-1] - 3, 2) if options == "padded" else shape[-1]
        labels = np.random.default_rng(0).integers(classes, size=shape[:-1])
        labels.flat[:1], labels.flat[3::4] = classes - 1, -100
        x[labels == -100], x[..., classes:] = np.nan, np.nan
        extra = [None, None, 0.25]
        if options == "weighted":
            extra = [abs(normal(classes, 1)), abs(normal(labels.shape, 2)), 0.25]
        elif options == "plain":
            x[(np.arange(classes) % 3 == 0) & (np.arange(classes) != labels[..., None])], extra = -np.inf, []
        attributes = {"classes": classes} if options == "padded" else {}
        _, *saved = check(device_backend, "CrossEntropy", dtype, [x, labels, *extra], shift, **attributes)
        check(device_backend, "CrossEntropyGrad", dtype, [x, labels, 300, *saved, *extra], shift, **attributes)


@pytest.mark.parametrize("label", [-1, 5, 2**40])
def test_a_bad_label_gives_nan(device_backend, label):
    inputs = [normal((3, 5)), [1, label, 4]]
    mean, *saved = run(device_backend, "CrossEntropy", np.float32, inputs)[0]
    (d_x,) = check(device_backend, "CrossEntropyGrad", np.float32, [*inputs, 1, *saved])
    assert np.isnan(mean) and np.isnan(d_x).all(1).tolist() == [False, True, False]


def test_more_classes_than_columns_are_refused(device_backend):
    with pytest.raises(Exception, match=r"There are 4 classes, but there must be from 1 to X's width, 3\."):
        run(device_backend, "CrossEntropy", np.float32, [normal((2, 3)), [0, 1]], classes=4)


@pytest.mark.parametrize("centred", [0, 1])
def test_norms(device_backend, dtype, centred):
    attributes = {"centred": centred, "epsilon": 0.125}
    for index, (shape, shift) in enumerate(shapes(device_backend)):
        # Sixteenths, so that half types hold the sum exactly.
        x, other, d_y = (np.round(normal(shape, seed) * 16) / 16 + 3 * (seed == 0) for seed in range(3))
        scale, bias = normal(shape[-1], 3), normal(shape[-1], 4)
        for inputs, wanted in [([x, scale, bias, other], (True, index % 2 == 0)), ([x, scale], (True, index % 2 == 1))]:
            check(device_backend, "RowNorm", dtype, inputs, shift, wanted, **attributes)
        some = tuple(index % 3 == output for output in range(3))
        check(device_backend, "RowNormGrad", dtype, [d_y, x, scale, other], shift, slack=300, **attributes)
        check(device_backend, "RowNormGrad", dtype, [d_y, x, scale], shift, some, slack=300, **attributes)


def test_a_norm_is_not_thrown_by_a_large_mean(device_backend):
    x, ones = normal((4, 384)) + 1000, np.ones(384)
    check(device_backend, "RowNorm", np.float32, [x, ones], slack=300)
    check(device_backend, "RowNormGrad", np.float32, [normal(x.shape, 1), x, ones], slack=600)


@pytest.mark.parametrize("log", [0, 1])
def test_softmax(device_backend, dtype, log):
    for shape, shift in shapes(device_backend):
        x, d_y = normal(shape) * 3 + 100, normal(shape, 1)
        x[..., 1::3] = -np.inf
        if len(x) > 2:
            x[2], d_y[2] = -np.inf, 0
        (y,) = check(device_backend, "RowSoftmax", dtype, [x], shift, log=log)
        check(device_backend, "RowSoftmaxGrad", dtype, [d_y, y], shift, slack=100, log=log)


@pytest.mark.parametrize("function", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations(device_backend, dtype, function):
    x = np.concatenate([np.linspace(-12, 12, 4801), [np.nan]])
    check(device_backend, "Activation", dtype, [x], slack=0.5, function=function)
    check(device_backend, "ActivationGrad", dtype, [np.full(x.shape, 2), x], slack=3, function=function)
    far = np.array([-6e4, -200, -90, 90, 200, 6e4])
    check(device_backend, "Activation", dtype, [far], slack=1e-9, function=function)
    check(device_backend, "ActivationGrad", dtype, [np.ones(6), far], slack=1, function=function)


@pytest.mark.parametrize("function", ["gelu", "gelu_tanh", "silu"])
def test_small_activations_keep_their_relative_precision(device_backend, function):
    x = -np.geomspace(1e-20, 5, 2000)
    found, expected = run(device_backend, "Activation", np.float32, [x], function=function)
    np.testing.assert_allclose(found, expected, rtol=4e-6)


def test_dropout(device_backend, dtype):
    keys = tuple(draw_keys(7, 1))
    for size, step, ratio, shift in [
        (0, 0, 0.5, 0),
        (40_001, 0, 0.1, 0),
        (77, 2**31, 0.5, 1),
        (9, 5, 0, 0),
        (9, 5, 1, 0),
    ]:
        check(device_backend, "SeededDropout", dtype, [normal(size), step, ratio], shift, slack=1, keys=keys)


def test_dropout_masks_stay_as_released(device_backend):
    (y,), _ = run(device_backend, "SeededDropout", np.float32, [np.ones(48), 1234567, 0.3], keys=tuple(draw_keys(5, 2)))
    assert "".join("1" if kept else "0" for kept in y) == "110111111111100011001111111100011011010110111111"


def test_sums_do_not_depend_on_threads_or_runs(device_backend):
    x, labels = normal((700, 260)), np.arange(700) % 260
    for op, inputs in [("RowNormGrad", [normal(x.shape, 1), x, x[0]]), ("CrossEntropy", [x, labels])]:
        first, second = (run(device_backend, op, np.float32, inputs, threads=threads)[0] for threads in (1, 3))
        assert [each.tobytes() for each in first] == [each.tobytes() for each in second]
