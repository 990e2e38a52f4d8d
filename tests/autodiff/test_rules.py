"""Every sample node against finite differences: however much is known of its shapes, and to second order."""

import dataclasses
from itertools import product

import numpy as np
import pytest

import ort_ops
from ort_ops.testing.oracle import has_floats
from tests.autodiff.differences import check, plain_session
from tests.autodiff.samples import SAMPLES
from tests.support import assert_close, run, some

pytestmark = pytest.mark.filterwarnings("ignore:.*does not depend on")


@pytest.mark.parametrize(
    ("sample", "shapes"), [*product(SAMPLES, ["dynamic"]), *some(product(SAMPLES, ["static", "unknown"]))], ids=str
)
def test_first_derivative(sample, shapes):
    model, feeds, wrt = sample.build(shapes)
    try:
        assert check(model, feeds, wrt) > 0
    except ort_ops.Error as error:
        if not (shapes == "unknown" and sample.needs_rank and "declare" in str(error)):
            raise


def seeded_gradient(sample, shapes):
    model, feeds, wrt = sample.build(shapes)
    output = plain_session(model).run(["out0"], feeds)[0]
    seed = np.random.default_rng(1).normal(size=output.shape).astype(output.dtype)
    return ort_ops.grad(model, "out0", wrt, output_grad=True), {**feeds, "out0_grad": seed}, wrt


@pytest.mark.parametrize("sample", some(SAMPLES), ids=str)
def test_second_derivative(sample):
    model, feeds, wrt = seeded_gradient(sample, "dynamic")
    assert check(model, feeds, [*wrt, "out0_grad"], outputs=[f"{name}_grad" for name in wrt[:3]]) > 0


def cuda_forward_agrees(sample, shapes):
    model, feeds, _ = sample.build(shapes)
    try:
        assert_close(run(model, feeds, "cuda")["out0"], run(model, feeds)["out0"], 1e-4)
    except Exception:
        return False
    return True


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_native_kernels_agree_with_standard_operators(sample, shapes, device_backend):
    if device_backend == "cuda" and sample.op != "BatchNormalization" and not cuda_forward_agrees(sample, shapes):
        pytest.skip("ONNX Runtime's own CUDA kernel refuses this node, or computes something else than its CPU kernel")
    model, feeds, _ = seeded_gradient(sample, shapes)
    expected = run(model, feeds)
    for name, actual in run(model, feeds, device_backend).items():
        if has_floats(actual):
            assert_close(actual, expected[name], 1e-4, name)


def converted(sample, dtype):
    """The sample in another float type, with values that float16 holds exactly."""
    inputs = [
        array.astype(np.float16).astype(dtype) if has_floats(array) and index not in sample.fixed else array
        for index, array in enumerate(sample.inputs)
    ]
    return dataclasses.replace(sample, inputs=inputs)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 5e-2), ("float64", 1e-3)])
@pytest.mark.parametrize("sample", some(SAMPLES), ids=str)
def test_gradient_runs_in_every_type_that_the_operator_does(sample, dtype, tolerance):
    try:
        model, feeds, _ = converted(sample, dtype).build("dynamic")
        plain_session(model).run(None, feeds)
    except Exception:
        pytest.skip(f"ONNX Runtime has no {dtype} kernel for this operator")
    model, feeds, wrt = seeded_gradient(converted(sample, dtype), "dynamic")
    actual, expected = run(model, feeds), run(*seeded_gradient(converted(sample, "float32"), "dynamic")[:2])
    for name in wrt:
        assert actual[f"{name}_grad"].dtype == dtype
        assert_close(actual[f"{name}_grad"], expected[f"{name}_grad"], tolerance, name)
