"""ModifiedHuberLoss: a squared hinge that turns linear for badly wrong scores."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Value, define, idioms, rule
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN, Port, ValueCheck, check_same_shape

__all__ = ["modified_huber_loss"]

_INPUTS = (Port("X"), Port("Y", types=("T", "int64")))
_BAD_LABEL = "Y[{index}] is {found:g}, but labels must be 0 or 1."
_SIGNED_LABEL = _BAD_LABEL + " Convert labels of -1 and 1 with (Y + 1) / 2."


def modified_huber_loss(x: Value, y: Value, *, name: str | None = None) -> Value:
    """The loss of each score in `x`, against labels `y` that are 0 or 1."""
    return MODIFIED_HUBER_LOSS(x, y, name=name)[0]


def _check(x: Any, y: Any) -> None:
    check_same_shape("Y", y, "X", x.shape)


def _check_grad(d_out: Any, x: Any, y: Any) -> None:
    _check(x, y)
    check_same_shape("dOut", d_out, "X", x.shape)


def _reference_sign(y: np.ndarray) -> np.ndarray:
    for index in np.flatnonzero((y != 0) & (y != 1))[:1]:
        found = y.flat[index]
        raise InputError((_SIGNED_LABEL if found == -1 else _BAD_LABEL).format(index=index, found=found))
    return 2 * y - 1


def _reference(x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    v = x * _reference_sign(y)
    return [np.where(v < -1, -4 * v, np.where(v >= 1, 0, (1 - v) ** 2)), v]


def _reference_grad(d_out: np.ndarray, x: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    sign = _reference_sign(y)
    v = x * sign
    return [d_out * sign * np.where(v < -1, -4, np.where(v >= 1, 0, -2 * (1 - v)))]


def _sign(x: Value, y: Value) -> Value:
    """2 Y - 1 in the widened type of X, and NaN for a bad label."""
    label = idioms.require_shape(y, x, "ModifiedHuberLoss: Y needs X's shape").astype(idioms.widen(x))
    return x.builder.Where(_is_label(label), label * 2 - 1, np.nan)


def _is_label(label: Value) -> Value:
    return label.equal(0) | label.equal(1)


def _decompose(x: Value, y: Value) -> list[Value]:
    g, v = x.builder, idioms.widen(x) * _sign(x, y)
    margin = g.Where(v >= 1, 0, 1 - v)
    return [g.Where(v < -1, v * -4, margin * margin), v]


def _decompose_grad(d_out: Value, x: Value, y: Value) -> list[Value]:
    g, sign = x.builder, _sign(x, y)
    v = idioms.widen(x) * sign
    return [idioms.widen(d_out) * sign * g.Where(v < -1, -4, g.Where(v >= 1, 0, (v - 1) * 2))]


def _value_checks(x: Value, y: Value) -> list[ValueCheck]:
    labels = idioms.widen(y).reshape(-1)
    return [ValueCheck(_SIGNED_LABEL, labels.equal(-1), labels), ValueCheck(_BAD_LABEL, ~_is_label(labels), labels)]


MODIFIED_HUBER_LOSS = define(
    "ModifiedHuberLoss",
    DOMAIN,
    inputs=_INPUTS,
    outputs=(Port("Out"), Port("IntermediateVal", optional=True)),
    check=_check,
    shapes=lambda x, y: [x.shape, x.shape],
    reference=_reference,
    decompose=_decompose,
    value_checks=_value_checks,
)

MODIFIED_HUBER_LOSS_GRAD = define(
    "ModifiedHuberLossGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), *_INPUTS),
    outputs=(Port("dX"),),
    check=_check_grad,
    shapes=lambda d_out, x, y: [x.shape],
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("ModifiedHuberLoss", DOMAIN)
def _gradient(node: Node, d_out: Value | None, d_v: Value | None) -> Gradients:
    x, y = node.input(0), node.input(1)
    d_x = None if d_out is None else MODIFIED_HUBER_LOSS_GRAD(d_out, x, y, name=f"{node.name}_grad")[0]
    if d_v is not None:
        through_v = idioms.widen(d_v) * _sign(x, y)
        d_x = (through_v if d_x is None else idioms.widen(d_x) + through_v).astype(x)
    return [d_x, None]


@rule("ModifiedHuberLossGrad", INTERNAL_DOMAIN)
def _second_gradient(node: Node, dd_x: Value) -> Gradients:
    d_out, x, y = (node.input(index) for index in range(3))
    v = idioms.widen(x) * _sign(x, y)
    curved = idioms.masked(idioms.widen(dd_x) * idioms.widen(d_out) * 2, (v >= -1) & (v < 1))
    return [MODIFIED_HUBER_LOSS_GRAD(dd_x, x, y, name=f"{node.name}_grad")[0], curved.astype(x), None]
