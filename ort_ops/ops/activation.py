"""Activation: Relu, GELU or SiLU, with a gradient in one pass."""

import math
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Value, define, dtypes, idioms, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_same_shape

GELU_LINEAR, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
# These are x * sigmoid(a x + b x^3), as 1 + tanh(u) is 2 sigmoid(2 u).
GATES = {"silu": (1, 0), "gelu_tanh": (2 * GELU_LINEAR, 2 * GELU_LINEAR * GELU_CUBIC)}
BELL_HEIGHT = 1 / math.sqrt(2 * math.pi)


def _check(x: Any, function: str) -> None:
    if function not in ("relu", "gelu", *GATES):
        raise InputError(f"function is {function!r}, but must be relu, gelu, gelu_tanh or silu.")


def _check_grad(d_y: Any, x: Any, function: str) -> None:
    _check(x, function)
    check_same_shape("dY", d_y, "X", x.shape)


def _reference_gate(x: np.ndarray, function: str) -> tuple[np.ndarray, np.ndarray]:
    """What multiplies x, and its slope."""
    if function == "gelu":
        return np.vectorize(math.erfc, [float])(x * -math.sqrt(0.5)) / 2, np.exp(x * x / -2) * BELL_HEIGHT
    a, b = GATES[function]
    argument = (b * x * x + a) * x
    gate = 1 / (1 + np.exp(-argument))
    return gate, gate / (1 + np.exp(argument)) * (3 * b * x * x + a)


def _reference(x: np.ndarray, function: str) -> list[np.ndarray]:
    return [np.where(x <= 0, 0, x) if function == "relu" else x * _reference_gate(x, function)[0]]


def _reference_grad(d_y: np.ndarray, x: np.ndarray, function: str) -> list[np.ndarray]:
    if function == "relu":
        return [np.where(x <= 0, 0, d_y)]
    gate, slope = _reference_gate(x, function)
    return [d_y * (gate + x * slope)]


def _normal_distribution(x: Value) -> Value:
    g = x.builder
    if x.dtype != dtypes.DOUBLE:
        return (g.Erf(x * math.sqrt(0.5)) + 1) * 0.5
    # ONNX Runtime has no float64 Erf. This is 1/2 + bell(x) (x + x^3 / 3 + x^5 / (3 5) + ...), and flat beyond 8.5.
    terms = np.arange(120.0)
    x = g.Where(x > 8.5, 8.5, g.Where(x < -8.5, -8.5, x))
    series = ((x * x / 64)[..., None] ** terms * (np.cumprod(64 / (2 * terms + 1)) / 64)).sum(-1)
    return idioms.reshape_like(series, x) * x * _bell(x) + 0.5


def _bell(x: Value) -> Value:
    return x.builder.Exp(x * x * -0.5) * BELL_HEIGHT


def _sigmoid_gate(x: Value, function: str) -> Value:
    a, b = GATES[function]
    return x.builder.Sigmoid((x * x * b + a) * x if b else x)


def _decompose(x: Value, function: str) -> list[Value]:
    x = idioms.widen(x)
    if function == "relu":
        return [x.builder.Relu(x)]
    return [x * (_normal_distribution(x) if function == "gelu" else _sigmoid_gate(x, function))]


def _decompose_grad(d_y: Value, x: Value, function: str) -> list[Value]:
    d_y, x = idioms.widen(d_y), idioms.widen(x)
    if function == "relu":
        return [x.builder.Where(x <= 0, 0, d_y)]
    if function == "gelu":
        return [d_y * (_normal_distribution(x) + x * _bell(x))]
    (a, b), gate = GATES[function], _sigmoid_gate(x, function)
    return [d_y * gate * ((1 - gate) * x * (x * x * (3 * b) + a if b else a) + 1)]


ACTIVATION = define(
    "Activation",
    INTERNAL_DOMAIN,
    inputs=(Port("X"),),
    outputs=(Port("Y"),),
    attributes={"function": "relu"},
    check=_check,
    reference=_reference,
    decompose=_decompose,
    autocast="follows",
)

ACTIVATION_GRAD = define(
    "ActivationGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dY"), Port("X")),
    outputs=(Port("dX"),),
    attributes={"function": "relu"},
    check=_check_grad,
    shapes=lambda d_y, x, function: [x.shape],
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("Activation", INTERNAL_DOMAIN)
def _gradient(node: Node, d_y: Value) -> Gradients:
    function = node.attribute("function")
    # Relu's output says as much as its input, and the next layer keeps it anyway.
    saved = node.output if function == "relu" else node.input(0)
    return ACTIVATION_GRAD(d_y, saved, function=function, name=f"{node.name}_grad")
