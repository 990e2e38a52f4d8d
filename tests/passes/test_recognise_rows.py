"""Norms, activations and losses are recognised where they should be, and keep their values and gradients."""

import math

import numpy as np
import pytest

import ort_ops
from ort_ops.autodiff.gradients import gradients
from ort_ops.ir import idioms
from ort_ops.ir.operator import INTERNAL_DOMAIN
from ort_ops.ir.value import live_nodes
from ort_ops.passes.recognise import recognise
from tests.helpers import loss_and_gradients, normal
from tests.support import assert_close, run

SHAPES = {"x": ["n", 4, 4], "other": ["n", 4, 4], "loose": ["m", 4, 4], "scale": [4], "bias": [4]}
LABELS = np.array([[0, 3, 1, 1], [2, 1, 0, 3]])
CUBIC, LINEAR = 0.044715, math.sqrt(2 / math.pi)


class Inputs:
    def __init__(self, g, dtype):
        self.__dict__.update({name: g.input(name, dtype, shape) for name, shape in SHAPES.items()})


def bert_norm(g, x, axis=-1, power=2, keepdims=True):
    deviation = x - x.mean(axis, keepdims)
    return deviation / g.Sqrt((deviation**power).mean(axis, keepdims) + 0.125)


def llama_norm(g, x, scale):
    wide = g.Cast(x, to=1)
    return scale * g.CastLike(wide * g.Reciprocal(g.Sqrt((wide**2).mean(-1, True) + 1e-6)), x)


def pre_norm(g, v):
    total = v.x + v.other
    return g.Sin(total) * g.LayerNormalization(total, v.scale, v.bias) + g.RMSNormalization(total, v.bias)


def with_statistics(g, v):
    y, mean, inverse = g.node("LayerNormalization", [v.x, v.scale], outputs=3).outputs
    return y * inverse + mean


def read_before_bias(g, v):
    scaled = bert_norm(g, v.x) * v.scale
    return (scaled + v.bias) * scaled


def gpt_gelu(g, x, cubic=CUBIC):
    return x * 0.5 * (g.Tanh((x + x**3 * cubic) * LINEAR) + 1)


def guarded_softmax(g, v):
    weights = g.Softmax(v.x + np.array([[0], [-np.inf], [0], [0]]))
    return g.Where(g.IsNaN(weights), 0, weights)


def own_loss(g, v, **attributes):
    return g.SoftmaxCrossEntropyLoss(v.x, LABELS, *attributes.pop("weights", ()), **attributes)


# The nodes that each must become. A RowNorm is listed with its optional inputs.
PATTERNS = {
    "LayerNormalization": (lambda g, v: g.LayerNormalization(v.x, v.scale, v.bias, epsilon=0.5), "RowNorm+Bias"),
    "its statistics": (with_statistics, "RowNorm"),
    "two axes": (lambda g, v: g.LayerNormalization(v.x, v.other[0], axis=1), ""),
    "one scale for all": (lambda g, v: g.LayerNormalization(v.x, v.scale[:1]), ""),
    "BERT's norm": (lambda g, v: bert_norm(g, v.x) * v.scale + v.bias, "RowNorm+Bias"),
    "read before its bias": (read_before_bias, "RowNorm"),
    "a bias of another shape": (lambda g, v: bert_norm(g, v.x) * v.scale + v.bias[:, None], "RowNorm"),
    "another axis": (lambda g, v: bert_norm(g, v.x, axis=1) * v.scale, ""),
    "another power": (lambda g, v: bert_norm(g, v.x, power=4) * v.scale, ""),
    "a dropped axis": (lambda g, v: bert_norm(g, v.x[0], keepdims=False) * v.scale, ""),
    "a scale down the rows": (lambda g, v: bert_norm(g, v.x) * v.scale[:, None], ""),
    "Llama's norm": (lambda g, v: llama_norm(g, v.x, v.scale), "RowNorm"),
    "another's mean square": (lambda g, v: v.x / g.Sqrt((v.other**2).mean(-1, True) + 1) * v.scale, ""),
    "post-norm": (lambda g, v: bert_norm(g, v.x + v.other) * v.scale + v.bias, "RowNorm+Bias+Residual"),
    "pre-norm": (pre_norm, "RowNorm+Bias+Residual RowNorm"),
    "a sum that broadcasts late": (lambda g, v: g.RMSNormalization(v.x + v.loose, v.scale), "RowNorm+Residual"),
    "a sum that broadcasts": (lambda g, v: g.RMSNormalization(v.x + v.other[:, :1], v.scale), "RowNorm"),
    "a scale made after the sum": (lambda g, v: g.RMSNormalization(v.x + v.other, v.scale + 1), "RowNorm"),
    "Gelu": (lambda g, v: g.Gelu(v.x) * g.Gelu(v.other, approximate="tanh"), "gelu gelu_tanh"),
    "BERT's GELU": (lambda g, v: v.x * (g.Erf(v.x / math.sqrt(2)) + 1) * 0.5, "gelu"),
    "GPT-2's GELU, of a product": (lambda g, v: gpt_gelu(g, v.x * v.other), "gelu_tanh"),
    "fast GELU": (lambda g, v: 0.5 * v.x * (1 + g.Tanh(v.x * LINEAR * (1 + CUBIC * v.x * v.x))), "gelu_tanh"),
    "another constant": (lambda g, v: gpt_gelu(g, v.x, 0.0447), ""),
    "a constant that adds an axis": (lambda g, v: gpt_gelu(g, v.x, np.full((1, 1, 1, 1), CUBIC)), ""),
    "another's gate": (lambda g, v: v.x * g.Sigmoid(v.other), ""),
    "SiLU, gating": (lambda g, v: g.Sigmoid(v.x) * v.x * v.other, "silu"),
    "BiasGelu": (lambda g, v: g.op("BiasGelu", v.x, v.bias, domain="com.microsoft"), "gelu"),
    "FastGelu": (lambda g, v: g.op("FastGelu", v.x, domain="com.microsoft"), "gelu_tanh"),
    "Relu": (lambda g, v: g.Relu(v.x), "relu"),
    "softmaxes": (lambda g, v: g.Softmax(v.x) * g.LogSoftmax(v.other, axis=2), "RowSoftmax RowSoftmax"),
    "a wholly masked row": (guarded_softmax, "RowSoftmax"),
    "softmax down the rows": (lambda g, v: g.Softmax(v.x, axis=1), ""),
    "a mean loss": (lambda g, v: own_loss(g, v, weights=[[1, 2, 3, 4]], ignore_index=1), "CrossEntropy"),
    "a summed loss": (lambda g, v: own_loss(g, v, reduction="sum"), "CrossEntropy"),
    "a loss for each row": (lambda g, v: own_loss(g, v, reduction="none"), ""),
}


def describe(node):
    if node.op_type == "RowNorm":
        return "RowNorm" + "+Bias" * (node.optional(2) is not None) + "+Residual" * (node.optional(3) is not None)
    return node.attribute("function") or node.op_type


def outcome(pattern, dtype, backend):
    """The fused nodes, and the value and gradients. The standard back end gets the graph as it was written."""
    g = ort_ops.Builder(23)
    y = pattern(g, Inputs(g, dtype))
    loss = g.Sin(idioms.widen(y) + 0.5).sum()
    if backend != "standard":
        g.roots = {y, loss}
        recognise(g)
    fused = " ".join(describe(node) for node in live_nodes(g.nodes, [y])[0] if node.domain == INTERNAL_DOMAIN)
    found = zip(SHAPES, gradients(loss, list(g.inputs.values())), strict=True)
    model = g.model(y=y, **{f"d_{name}": each for name, each in found if each is not None})
    feeds = {
        name: normal(*({"n": 2, "m": 1}.get(size, size) for size in shape), seed=seed, dtype=dtype)
        for seed, (name, shape) in enumerate(SHAPES.items())
    }
    return fused, run(model, feeds, backend)


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, "float32") for name in PATTERNS), ("Llama's norm", "float16"), ("pre-norm", "float16")]
)
def test_patterns(name, dtype, device_backend):
    pattern, nodes = PATTERNS[name]
    fused, found = outcome(pattern, dtype, device_backend)
    assert fused == nodes
    if nodes:
        expected = outcome(pattern, dtype, "standard")[1]
        assert found.keys() == expected.keys()
        for key, array in expected.items():
            assert_close(found[key], array, 2e-5 if dtype == "float32" else 1e-2, key)


def test_a_bad_label_in_the_models_own_loss_is_named():
    g = ort_ops.Builder()
    loss = g.SoftmaxCrossEntropyLoss(g.weight("w", normal(2, 3)), g.input("labels", "int64", [2]))
    with pytest.raises(Exception, match="a label is not one of the classes"):
        loss_and_gradients(g.model(loss=loss), {"labels": np.array([0, 3])}, loss=None)


def test_a_trained_epsilon_is_no_constant():
    g = ort_ops.Builder()
    x = g.input("x", "float32", [2, 4])
    y = x / g.Sqrt((x * x).mean(-1, True) + g.weight("epsilon", [0.5])) * g.weight("scale", normal(4))
    found = loss_and_gradients(g.model(y=y), {"x": normal(2, 4), "target": normal(2, 4)}, loss="mse")[1]
    assert found["epsilon"] != 0
