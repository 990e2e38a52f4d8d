"""Every sample node against finite differences: however much is known of its shapes, and to second order."""

import dataclasses
from itertools import product

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ort_ops
from ort_ops.testing.oracle import has_floats
from tests.autodiff.differences import RUNTIME_ERRORS, check, plain_session
from tests.rules.samples import SAMPLES
from tests.support import RANDOM, assert_close, finite_differences, parse, run, some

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


def require_working_gpu():
    """After a fault on the device every later call fails, and none of those is a kernel's refusal."""
    negated = run(parse("g (float[1] x) => (float[1] y) { y = Neg(x) }"), {"x": np.ones(1, np.float32)}, "cuda")
    assert negated["y"] == -1


def cuda_forward_agrees(sample, shapes):
    model, feeds, _ = sample.build(shapes)
    expected = run(model, feeds)["out0"]
    try:
        actual = run(model, feeds, "cuda")["out0"]
    except (ort_ops.Error, *RUNTIME_ERRORS) as error:
        if isinstance(error.__cause__ or error, RUNTIME_ERRORS):  # opening a session wraps them
            require_working_gpu()
            return False
        raise
    try:
        assert_close(actual, expected, 1e-4)
    except AssertionError:
        return False
    return True


@pytest.mark.parametrize("shapes", ["static", "dynamic"])
@pytest.mark.parametrize("sample", SAMPLES, ids=str)
def test_native_kernels_agree_with_standard_operators(sample, shapes, device_backend):
    if device_backend == "cuda" and sample.op != "BatchNormalization" and not cuda_forward_agrees(sample, shapes):
        pytest.skip("cuda: ONNX Runtime's own kernel refuses this node, or differs from its CPU kernel")
    model, feeds, _ = seeded_gradient(sample, shapes)
    expected = run(model, feeds)
    for name, actual in run(model, feeds, device_backend).items():
        if has_floats(actual):
            assert_close(actual, expected[name], 1e-4, name)


def converted(sample, dtype):
    """The sample in another float type, with values that float16 holds exactly."""
    kept = sample.fixed if sample.op in ("Resize", "Upsample") else ()  # scales are always float32
    inputs = [
        array.astype(np.float16).astype(dtype) if has_floats(array) and index not in kept else array
        for index, array in enumerate(sample.inputs)
    ]
    return dataclasses.replace(sample, inputs=inputs)


# What ONNX Runtime cannot run on the CPU in a type: an operator, or one with its opset or its reduction.
NOT_RUN = {
    "float16": """Celu DequantizeLinear18 ScatterElements:add ScatterElements:mul
        ScatterND:add ScatterND:mul ScatterND:max ScatterND:min""".split(),
    "float64": """Asinh Atan Attention18 AveragePool BiasGelu Celu Clip9 Col2Im Conv ConvTranspose DequantizeLinear Det
        EmbedLayerNormalization Erf FusedConv FusedGemm Gelu18 GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample16
        GRU InstanceNormalization LpPool LRN LSTM MatMulNBits MaxRoiPool MaxUnpool Mean MultiHeadAttention OneHot Resize
        RNN RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization Upsample""".split(),
}


def runs_in(sample, dtype):
    names = {sample.op, f"{sample.op}{sample.opset}", f"{sample.op}:{sample.attributes.get('reduction')}"}
    # ONNX's body for this one holds a float32 constant.
    return names.isdisjoint(NOT_RUN[dtype]) and sample.op != "MeanVarianceNormalization"


@pytest.mark.parametrize(
    ("sample", "dtype"),
    [(sample, dtype) for dtype in NOT_RUN for sample in some(SAMPLES) if runs_in(sample, dtype)],
    ids=str,
)
def test_gradient_runs_in_every_type_that_the_operator_does(sample, dtype):
    tolerance = 5e-2 if dtype == "float16" else 1e-3
    model, feeds, wrt = seeded_gradient(converted(sample, dtype), "dynamic")
    actual, expected = run(model, feeds), run(*seeded_gradient(converted(sample, "float32"), "dynamic")[:2])
    for name in wrt:
        assert actual[f"{name}_grad"].dtype == dtype
        assert_close(actual[f"{name}_grad"], expected[f"{name}_grad"], tolerance, name)


@pytest.mark.parametrize("axes", [[1], []])
def test_mean_variance_normalization_heeds_its_epsilon_and_no_axes(axes):
    """No runtime has the opset that brought `epsilon`, so this runs on ONNX's reference."""
    text = "g(double[2, 3] w) => (double[2, 3] y) { y = MeanVarianceNormalization<epsilon = 0.5>(w) }"
    model, (w, seed) = parse(text, 29), RANDOM.normal(size=(2, 2, 3))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("axes", axes, attr_type=onnx.AttributeProto.INTS))

    def loss(w):
        over = tuple(axes) or None
        return (seed * (w - w.mean(over, keepdims=True)) / (w.std(over, keepdims=True) + 0.5)).sum()

    differentiated = ReferenceEvaluator(ort_ops.grad(model, wrt="w", output_grad=True))
    assert_close(differentiated.run(["w_grad"], {"w": w, "y_grad": seed})[0], finite_differences(loss, w), 1e-6)
