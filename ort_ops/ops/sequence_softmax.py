"""SequenceSoftmax: softmax over the rows of each sequence, for each column apart."""

from typing import Any

import numpy as np

from ort_ops.ir import Gradients, Node, Value, define, idioms, rule
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN, Port, check_same_shape
from ort_ops.ops.sequence_expand import SEQUENCE_EXPAND, SEQUENCE_EXPAND_GRAD, sequence_expand
from ort_ops.ops.sequence_pool import OFFSETS, SEQUENCE_POOL, check_sequences, offset_checks, sequence_pool
from ort_ops.ragged import operands
from ort_ops.ragged.tensor import with_levels

__all__ = ["sequence_softmax"]


def sequence_softmax(x: Value, offsets: Value | None = None, *, name: str | None = None) -> Any:
    """Softmax over the rows of each sequence of `x`, for each column apart. A Ragged needs no `offsets`."""
    rows, bounds, levels = operands.sequences("sequence_softmax", x, offsets)
    return with_levels(SEQUENCE_SOFTMAX(rows, bounds, name=name)[0], levels)


def _check_grad(d_out: Any, out: Any, bounds: Any) -> None:
    check_sequences("Out", out, bounds)
    check_same_shape("dOut", d_out, "Out", out.shape)


def _pooled_in_each_row(x: np.ndarray, bounds: np.ndarray, mode: str) -> np.ndarray:
    return np.repeat(SEQUENCE_POOL.reference(x, bounds, mode, 0.0)[0], np.diff(bounds), axis=0)


def _reference(x: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    powers = np.exp(x - _pooled_in_each_row(x, bounds, "max"))
    return [powers / _pooled_in_each_row(powers, bounds, "sum")]


def _reference_grad(d_out: np.ndarray, out: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    return [out * (d_out - _pooled_in_each_row(d_out * out, bounds, "sum"))]


def _sum_in_each_row(x: Value, bounds: Value) -> Value:
    return SEQUENCE_EXPAND.decompose(SEQUENCE_EXPAND_GRAD.decompose(x, bounds)[0].astype(x), bounds, x)[0]


def _decompose(x: Value, bounds: Value) -> list[Value]:
    x = idioms.widen(x)
    peaks = SEQUENCE_EXPAND.decompose(SEQUENCE_POOL.decompose(x, bounds, "max", 0.0)[0], bounds, x)[0]
    powers = x.builder.Exp(x - peaks)
    return [powers / _sum_in_each_row(powers, bounds)]


def _decompose_grad(d_out: Value, out: Value, bounds: Value) -> list[Value]:
    d_out, out = idioms.widen(d_out), idioms.widen(out)
    return [out * (d_out - _sum_in_each_row(d_out * out, bounds))]


SEQUENCE_SOFTMAX = define(
    "SequenceSoftmax",
    DOMAIN,
    inputs=(Port("X"), OFFSETS),
    outputs=(Port("Out"),),
    check=lambda x, bounds: check_sequences("X", x, bounds),
    reference=_reference,
    decompose=_decompose,
    value_checks=offset_checks,
    autocast="follows",
)

SEQUENCE_SOFTMAX_GRAD = define(
    "SequenceSoftmaxGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), Port("Out"), OFFSETS),
    outputs=(Port("dX"),),
    check=_check_grad,
    shapes=lambda d_out, out, bounds: [out.shape],
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("SequenceSoftmax", DOMAIN)
def _gradient(node: Node, d_out: Value) -> Gradients:
    return [SEQUENCE_SOFTMAX_GRAD(d_out, node.output, node.input(1), name=f"{node.name}_grad")[0], None]


@rule("SequenceSoftmaxGrad", INTERNAL_DOMAIN)
def _second_gradient(node: Node, dd_x: Value) -> Gradients:
    d_out, out, bounds = (node.input(index) for index in range(3))

    def through_out() -> Value:
        first, second, shares = map(idioms.widen, (d_out, dd_x, out))
        means = [sequence_expand(sequence_pool(each * shares, bounds), bounds, out) for each in (first, second)]
        return (second * (first - means[0]) - first * means[1]).astype(out)

    return [lambda: SEQUENCE_SOFTMAX_GRAD(dd_x, out, bounds, name=f"{node.name}_grad")[0], through_out, None]
