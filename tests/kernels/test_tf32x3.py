"""Large float32 products and convolutions on CUDA, which Hopper splits for its tensor cores, against float64.

Each has at least 2.5e8 multiply-adds. The tolerance is far below TF32's error, so a missing part shows.
"""

from ctypes import byref, c_int

import numpy as np
import pytest

from ort_ops.runtime import cuda_driver as driver
from tests.kernels.harness import BoundKernel, reference, run
from tests.kernels.test_images import PADDED, check, convolution_inputs, normal
from tests.kernels.test_matrices import padded

pytestmark = pytest.mark.usefixtures("cuda")

# Rows, columns and depth.
SIZES = {
    "odd": (1001, 259, 1003),
    "odd-turned": (259, 1001, 1003),
    "turned": (259, 1004, 1004),
    "narrow": (9000, 33, 900),
    "shallow": (4100, 2052, 33),
    "wide-tiles": (2100, 1024, 130),
    "middle-tiles": (4096, 384, 384),
    "many-parts": (260, 64, 17001),
    "sliced": (260, 256, 66000),
}
# The image, the weights and the attributes.
CONVOLUTIONS = {
    "same": ((9, 29, 27, 64), (64, 64, 3, 3), PADDED),
    "strided": ((19, 29, 26, 80), (208, 80, 3, 3), {"strides": [2, 2], **PADDED}),
    "skipping": ((23, 21, 20, 272), (560, 272, 1, 1), {"strides": [2, 3]}),
    "dilated": ((25, 31, 33, 96), (144, 96, 3, 4), {"strides": [2, 3], "dilations": [2, 2], "pads": [3, 1, 3, 1]}),
    "uneven": ((21, 30, 31, 36), (68, 36, 3, 2), {"pads": [2, 0, 0, 1]}),
    "mixed-taps": ((4, 30, 31, 108), (72, 108, 3, 3), PADDED),
    "stem": ((7, 130, 121, 3), (64, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}),
    "planes": ((9, 64, 29, 27), (130, 64, 2, 2), {"channels_first": 1}),
}


def aligned(array):
    """The array with rows of whole packs, and how many columns of NaN that took."""
    count = -array.shape[1] % 4
    return padded(array, count, np.nan), count


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("name", SIZES)
def test_linear(name, transposed):
    rows, columns, depth = SIZES[name]
    (x, skipped), weight = aligned(normal("float32", rows, depth)), normal("float32", depth, columns)
    bias, addend = normal("float32", columns), normal("float32", rows, columns)
    inputs, options = [x, weight.T.copy() if transposed else weight], {"transposed": transposed, "skipped": skipped}
    check("cuda", "Linear", [*inputs, bias, addend], **options)
    check("cuda", "Linear", inputs, padding=3, **options)


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("name", SIZES)
def test_linear_gradient(name, transposed):
    inputs, outputs, rows = SIZES[name]
    (x, skipped), (dy, padding) = (aligned(normal("float32", rows, width)) for width in (inputs, outputs))
    addend = normal("float32", *((outputs, inputs) if transposed else (inputs, outputs)))
    check("cuda", "LinearGrad", [dy, x, addend], [1], transposed=transposed, skipped=skipped, padding=padding)


def test_misaligned_tensors():
    rows, columns, depth = SIZES["middle-tiles"]
    check("cuda", "Linear", [normal("float32", rows, depth), normal("float32", depth, columns)], shift=1)


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name):
    *_, attributes = problem = CONVOLUTIONS[name]
    dy, x, w = convolution_inputs("float32", *problem)
    check("cuda", "Conv2d", [x, w], **attributes)
    check("cuda", "Conv2dGrad", [dy, x, w], **attributes)


def test_every_run_and_replay_gives_the_same_bits():
    *_, attributes = problem = CONVOLUTIONS["strided"]
    inputs, found = convolution_inputs("float32", *problem), set()
    for options in (None, {"enable_cuda_graph": "1"}):
        shapes = [x.shape for x in inputs[1:]]
        kernel = BoundKernel("cuda", "Conv2dGrad", inputs, shapes, provider_options=options, **attributes)
        found |= {b"".join(result.tobytes() for result in kernel.run()) for _ in range(10)}
    assert len(found) == 1


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_spoils_its_own_row_or_column_alone(value):
    x, weight = normal("float32", 1001, 1004), normal("float32", 1004, 259)
    x[-1, -1] = x[5, 0] = weight[-1, -1] = weight[7, 3] = value
    (y,) = run("cuda", "Linear", [x, weight], [(1001, 259)])
    np.testing.assert_array_equal(np.isfinite(y), np.isfinite(reference("Linear", [x, weight])[0]))


@pytest.mark.parametrize("depth", [32, 8192])
def test_each_result_keeps_its_digits_at_any_depth_and_scale(depth):
    """With terms of one sign, sums that the tensor cores kept would fall short by 1e-5 at the greater depth."""
    generation = c_int()
    driver.call("cuDeviceGetAttribute", byref(generation), 75, 0)
    if generation.value != 9:
        pytest.skip("hardware: only Hopper splits its products")
    random = np.random.default_rng(0)
    x = (random.random((4224, depth)) * 10 ** random.uniform(-15, 15, (4224, 1))).astype(np.float32)
    weight = (random.random((depth, 2048)) * 10 ** random.uniform(-15, 15, 2048)).astype(np.float32)
    (y,) = run("cuda", "Linear", [x, weight], [(4224, 2048)])
    errors = y / (x.astype(np.float64) @ weight) - 1
    assert abs(errors.mean()) < 3e-7 and abs(errors).max() < 3e-6
