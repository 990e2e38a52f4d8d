"""The kernels of convolutional networks, on shapes that reach every path in them, against the NumPy references."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.kernels.harness import SPECS, BoundKernel, reference, run
from tests.support import FLOAT_TYPES, RANDOM, TOLERANCE, assert_close


def normal(dtype, *shape):
    return RANDOM.standard_normal(shape, np.float32).astype(dtype)


def wide(dtype):
    return "float64" if dtype == "float64" else "float32"


def vectors(dtype, channels):
    """Scale, bias, mean and variance."""
    scale, bias, mean, deviation = normal(wide(dtype), 4, channels)
    return [scale, bias, mean, deviation**2 + 0.5]


def check(device, op, inputs, unwanted=(), shift=0, tolerance=None, **attributes):
    expected = reference(op, inputs, **attributes)
    shapes = [None if index in unwanted else value.shape for index, value in enumerate(expected)]
    results = run(device, op, inputs, shapes, shift, **attributes)
    for index, (result, value) in enumerate(zip(results, expected, strict=True)):
        if result is not None:
            allowed = 0 if result.dtype == np.uint8 else tolerance or TOLERANCE[inputs[0].dtype.name]
            assert_close(result, value, allowed, f"output {index} of {op}, {inputs[0].shape}, {attributes}")
    return results


PADDED = {"pads": [1, 1, 1, 1]}
# The image, the weights and the attributes.
CONVOLUTIONS = {
    "stem": ((2, 3, 21, 38), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4, "channels_first": 1}),
    "grey": ((3, 8, 8, 1), (16, 1, 3, 3), PADDED),
    "colour": ((2, 35, 18, 2), (72, 2, 5, 3), {"strides": [1, 2], "pads": [0, 2, 1, 0]}),
    "patches": ((2, 9, 13, 3), (10, 3, 4, 4), {"strides": [4, 4]}),
    "thin-dilated": ((2, 9, 8, 2), (5, 2, 2, 3), {"strides": [2, 3], "dilations": [2, 1], "pads": [0, 2, 1, 0]}),
    "strided": ((3, 29, 26, 8), (24, 8, 3, 3), {"strides": [2, 2], **PADDED}),
    "skipping": ((2, 6, 7, 16), (8, 16, 1, 1), {"strides": [2, 3]}),
    "deep": ((1, 3, 3, 40), (270, 40, 3, 3), PADDED),
    "uneven": ((2, 7, 6, 6), (9, 2, 3, 2), {"strides": [2, 1], "dilations": [2, 3], "pads": [4, 0, 1, 5], "group": 3}),
    "planes": ((2, 6, 5, 4), (7, 6, 2, 2), {"channels_first": 1}),
    "depthwise": ((2, 20, 19, 24), (24, 1, 3, 3), {"group": 24, **PADDED}),
    "depthwise-strided": ((2, 9, 8, 5), (5, 1, 5, 5), {"group": 5, "strides": [2, 2], "pads": [1, 1, 2, 2]}),
    "depthwise-halving": ((3, 17, 34, 12), (12, 1, 3, 3), {"group": 12, "strides": [2, 2], "pads": [0, 0, 1, 1]}),
    "depthwise-odd-pad": ((2, 9, 17, 8), (8, 1, 4, 4), {"group": 8, "strides": [3, 2], "pads": [1, 3, 2, 0]}),
    "depthwise-seven": ((2, 8, 25, 84), (84, 1, 7, 7), {"group": 84, "pads": [3] * 4}),
    "depthwise-seven-halving": ((1, 9, 33, 4), (4, 1, 2, 7), {"group": 4, "strides": [1, 2], "pads": [0, 3, 0, 3]}),
    "depthwise-long": ((2, 1, 70, 8), (8, 1, 1, 17), {"group": 8, "pads": [0, 16, 0, 0]}),
    "depthwise-dilated": ((2, 7, 53, 8), (8, 1, 2, 5), {"group": 8, "dilations": [2, 3], "pads": [2, 7, 0, 5]}),
    "depthwise-many-strips": ((9, 64, 64, 128), (128, 1, 3, 3), {"group": 128, **PADDED}),
    "multiplier": ((2, 5, 5, 3), (6, 1, 3, 3), {"group": 3}),
    "no-images": ((0, 4, 4, 2), (3, 2, 3, 3), PADDED),
    "no-channels": ((1, 4, 4, 0), (3, 0, 3, 3), PADDED),
}
# On the CPU, these take Winograd's method in each of its orders.
TILED = {
    "many-tiles": ((3, 22, 17, 32), (40, 32, 3, 3), PADDED),
    "many-weights": ((2, 12, 12, 136), (128, 136, 3, 3), {"pads": [0, 3, 2, 0]}),
}


def convolution_inputs(dtype, image, weights, attributes):
    x, w = normal(dtype, *image), normal(dtype, *weights).astype(wide(dtype))
    spec = SPECS["Conv2d"]
    return normal(dtype, *spec.check(x, w, **{**spec.attributes, **attributes})), x, w


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, dtype) for name in CONVOLUTIONS for dtype in FLOAT_TYPES), *((name, "float32") for name in TILED)],
)
def test_convolution(device_backend, name, dtype):
    *_, attributes = problem = {**CONVOLUTIONS, **TILED}[name]
    dy, x, w = convolution_inputs(dtype, *problem)
    for shift in (0, 1) if device_backend == "cuda" else (1,):
        check(device_backend, "Conv2d", [x, w], shift=shift, **attributes)
        check(device_backend, "Conv2dGrad", [dy, x, w], shift=shift, **attributes)


@pytest.mark.parametrize("device_backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("name", [*CONVOLUTIONS, *TILED])
def test_convolution_in_tf32(device_backend, name):
    *_, attributes = problem = {**CONVOLUTIONS, **TILED}[name]
    dy, x, w = convolution_inputs("float32", *problem)
    check(device_backend, "Conv2d", [x, w], tolerance=2e-3, tf32=1, **attributes)
    check(device_backend, "Conv2dGrad", [dy, x, w], tolerance=2e-3, tf32=1, **attributes)


@pytest.mark.parametrize("name", ["stem", "strided", "depthwise", "many-tiles"])
def test_convolution_gives_the_same_bits_on_any_threads_and_at_once(device_backend, name):
    *_, attributes = problem = {**CONVOLUTIONS, **TILED}[name]
    inputs = convolution_inputs("float32", *problem)
    shapes = [array.shape for array in inputs[1:]]
    kernels = [BoundKernel(device_backend, "Conv2dGrad", inputs, shapes, threads=n, **attributes) for n in (1, 2, 2, 2)]
    first = kernels[0].run()
    with ThreadPoolExecutor(3) as pool:
        for results in pool.map(BoundKernel.run, kernels[1:]):
            assert [each.tobytes() for each in results] == [each.tobytes() for each in first]


@pytest.mark.parametrize("device_backend", ["cuda"], indirect=True)
def test_convolution_replays_as_a_cuda_graph(device_backend):
    *_, attributes = problem = CONVOLUTIONS["strided"]
    inputs = convolution_inputs("float32", *problem)
    expected, options = reference("Conv2dGrad", inputs, **attributes), {"enable_cuda_graph": "1"}
    shapes = [each.shape for each in expected]
    kernel = BoundKernel("cuda", "Conv2dGrad", inputs, shapes, provider_options=options, **attributes)
    for _ in range(3):
        for result, value in zip(kernel.run(), expected, strict=True):
            assert_close(result, value, 1e-5)


ROWS = [
    (0, 3),
    (3, 0),
    (1, 8),
    (7,),
    (2, 1),
    (3001, 1),
    (3, 401, 3),
    (701, 8),
    (9, 31, 24),
    (131, 64),
    (35, 264),
    (3, 1031),
]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_batch_norm(device_backend, dtype):
    for shape in ROWS + [(70001, 64)] * (device_backend == "cuda"):
        x, residual, dy, more = normal(dtype, 4, *shape)
        scale, bias, mean, variance = every = vectors(dtype, shape[-1])
        for shift in (0, 1) if device_backend == "cuda" else (1,):
            check(device_backend, "BatchStatistics", [x, mean, variance], shift=shift)
            (y,) = check(device_backend, "BatchNorm", [x, *every, residual], shift=shift, relu=1)
            check(device_backend, "BatchNorm", [x, None, bias], shift=shift)
            check(device_backend, "BatchNormGrad", [dy, more, x, y, *every], shift=shift, relu=1, training=1)
            check(device_backend, "BatchNormGrad", [dy, None, x, None, *every], [1, 3], shift, relu=1, training=1)
            check(device_backend, "BatchNormGrad", [dy, more, None, y, scale], [1, 2], shift, relu=1)


@pytest.mark.parametrize("rows", [50, 100_000])
def test_variance_survives_a_large_mean_and_an_outlier(device_backend, rows):
    x = normal("float32", rows, 4) * np.float32([1, 1, 1e-3, 1e-3]) + np.float32([1000, 0, 0, 0])
    x[0, 2] = x[-1, 3] = 5
    inputs = [x, *np.zeros((2, 4), np.float32)]
    _, variance, *_ = run(device_backend, "BatchStatistics", inputs, [(4,), (4,), None, None])
    np.testing.assert_allclose(variance, x.astype(np.float64).var(0), rtol=3e-5)


POOLS = [
    ((2, 13, 12, 16), {"kernel_shape": [3, 3], "strides": [2, 2], **PADDED}),
    ((2, 7, 8, 8), {"kernel_shape": [2, 3], "strides": [2, 2], "pads": [0, 2, 0, 0]}),
    ((3, 9, 7, 3), {"kernel_shape": [2, 2], "strides": [2, 2]}),
    ((1, 8, 11, 264), {"kernel_shape": [5, 4], "pads": [4, 0, 2, 3]}),
    ((2, 9, 10, 8), {"kernel_shape": [2, 3], "strides": [3, 2], "dilations": [2, 3], "pads": [1, 0, 0, 2]}),
    ((0, 2, 2, 4), {"kernel_shape": [2, 2]}),
]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_max_pool(device_backend, dtype):
    for shape, window in POOLS:
        x = (normal("float32", *shape) * 2).round().astype(dtype)  # with many ties
        scale, _, mean, variance = every = vectors(dtype, shape[-1])
        scale[0] = 0
        for shift in (0, 1):
            check(device_backend, "MaxPool2d", [x], [2], shift, **window)
            y, argmax, _ = check(device_backend, "MaxPool2d", [x, *every], shift=shift, relu=1, **window)
            inputs = [normal(dtype, *y.shape), argmax, np.array(shape)]
            check(device_backend, "MaxPool2dGrad", inputs, shift=shift, **window)
            statistics = [x, scale, mean, variance, *normal(wide(dtype), 2, shape[-1]) * 50]
            check(device_backend, "MaxPool2dGrad", [*inputs, *statistics], shift=shift, **window)


def test_max_pool_skips_nan_and_chooses_nothing_in_a_window_without_a_number(device_backend):
    x = np.float32([np.nan, 1, 2, np.nan, np.nan, -np.inf]).reshape(1, 1, 6, 1)
    y, argmax, _ = run(device_backend, "MaxPool2d", [x], [(1, 1, 3, 1)] * 3, kernel_shape=[1, 2], strides=[1, 2])
    assert y.ravel().tolist() == [1, 2, np.finfo(np.float32).min]
    assert argmax.ravel().tolist() == [1, 0, 255]


IMAGE, ONE = np.zeros((1, 2, 2, 1), np.float32), np.zeros((1, 1, 1, 1), np.float32)
TAPS = IMAGE.astype(np.uint8)


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Conv2d", [IMAGE, np.zeros((1, 1, 3, 1), np.float32)], {}, "A window spans 3, but the padded image only 2"),
        ("Conv2d", [IMAGE, ONE], {"strides": [0, 1]}, "strides is .0, 1., but needs 2 entries from 1"),
        ("Conv2d", [IMAGE, ONE], {"group": 0}, "does not fit 1 channels with group 0"),
        ("Conv2d", [IMAGE, ONE], {"pads": [2**20] * 4}, "fewer than 2.31 pixels"),
        ("Conv2dGrad", [ONE, IMAGE, ONE], {}, "dY has shape .1, 1, 1, 1., but needs the output's"),
        ("MaxPool2d", [IMAGE], {"kernel_shape": [16, 16]}, "may hold only 255 elements"),
        ("MaxPool2d", [IMAGE], {"pads": [0, 1, 0, 0]}, "must be less than kernel_shape"),
        ("MaxPool2dGrad", [IMAGE, TAPS, np.array([1, 3, 2, 1])], {}, "but needs the output's shape"),
        ("MaxPool2dGrad", [IMAGE, TAPS, np.array([1, -2, 2, 1])], {}, "The image's size is -2"),
        ("MaxPool2dGrad", [IMAGE, TAPS, np.array([1, 2, 2, 1]), IMAGE], {}, "X needs dScale and dBias"),
        ("BatchNormGrad", [IMAGE], {"relu": 1}, "X is required"),
    ],
)
def test_bad_input_is_named(device_backend, op, inputs, attributes, message):
    shapes = [(1,)] + [None] * (len(SPECS[op].outputs) - 1)
    with pytest.raises(Exception, match=message):
        run(device_backend, op, inputs, shapes, **attributes)
