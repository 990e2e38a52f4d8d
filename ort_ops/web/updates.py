"""The optimisers' operators in few passes over the weights, and without their gate.

Outside Python no state is updated in place, so the caller drops the results of a step whose status is bad.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from ort_ops.ir import Node, Results, Value, dtypes, idioms, made_by, pattern
from ort_ops.ir.formulas import behind, ours
from ort_ops.ir.queries import number

Setting = Any  # a float64 value, or a number if it is known
_SERIES_BELOW, _SERIES_TERMS = 0.25, 7


def _blend(*terms: tuple[Value, Setting]) -> Value:
    """The sum of these tensors, each times its setting."""
    kept = [(x, by) for x, by in terms if isinstance(by, Value) or by != 0] or [terms[0]]
    scaled = (x * by.astype(x) if isinstance(by, Value) else x if by == 1 else x * by for x, by in kept)
    return reduce(Value.__add__, scaled)


def _sgd(weight: Value, gradient: Value, scale: Setting, rate: Setting, decay: Setting) -> list[Value]:
    shrink = 1 if not isinstance(decay, Value) and decay == 0 else 1 - decay * rate
    return [_blend((weight, shrink), (gradient, -scale * rate))]


def _momentum(weight: Value, velocity: Value, gradient: Value, *settings: Setting) -> list[Value]:
    scale, rate, decay, momentum, gradient_share, velocity_share = settings
    direction = _blend((gradient, scale), (weight, decay))
    velocity = _blend((velocity, momentum), (direction, 1))
    return [_blend((weight, 1), (_blend((direction, gradient_share), (velocity, velocity_share)), -rate)), velocity]


def _adam(weight: Value, mean: Value, square: Value, gradient: Value, *settings: Setting) -> list[Value]:
    scale, rate, decay, shrink, eps, beta1, beta2 = settings
    direction = _blend((gradient, scale), (weight, decay))
    mean = _blend((mean, beta1), (direction, 1 - beta1))
    square = _blend((square, beta2), (direction * direction, 1 - beta2))
    ratio = mean / (weight.builder.Sqrt(square) + eps.astype(weight))
    return [_blend((weight, shrink), (ratio, -rate)), mean, square]


_FORMULAS: dict[str, Callable[..., list[Value]]] = {"SgdUpdate": _sgd, "MomentumUpdate": _momentum, "AdamUpdate": _adam}


@pattern("update", ours[tuple(_FORMULAS)]())
def ungated_update(node: Node) -> Results:
    *tensors, scalars = (node.input(index) for index in range(len(node.inputs)))
    if (joined := made_by(scalars, "Concat")) is None:
        return None
    settings = (each if (known := number(each)) is None else known for each in joined.inputs[1:])
    # ONNX Runtime goes through a tensor whose last size is 1 entry by entry, if the other operand is a scalar.
    weight = tensors[0]
    held = (x.reshape(-1) for x in tensors) if weight.shape and weight.shape[-1] == 1 else tensors
    after = _FORMULAS[node.op_type](*held, *(x.reshape() if isinstance(x, Value) else x for x in settings))
    return [idioms.reshape_like(x, weight) for x in after]


@pattern("sum of squares", ours.SumOfSquares())
def sum_of_squares(node: Node) -> Value | None:
    x = node.input(0)
    if x.shape is None or 0 in x.shape:
        return None
    return x.builder.ReduceSumSquare(x.astype(dtypes.FLOAT).reshape(-1), keepdims=1).astype(dtypes.DOUBLE)


@pattern("bias correction", lambda one, beta, count: behind(number, one) - behind(number, beta) ** count)
def bias_correction(one: float, beta: float, count: Value) -> Value | None:
    """In float32, and with a GPU's Pow, 1 - 0.999^count would keep three digits."""
    if one != 1 or not 0 < beta < 1 or count.dtype != dtypes.DOUBLE or count.shape != ():
        return None
    g, x = count.builder, count * -math.log(beta)
    series = reduce(lambda inner, power: 1 - x * inner / power, range(_SERIES_TERMS, 1, -1), 1.0)  # type: ignore[arg-type,return-value]
    return g.Where(abs(x) < _SERIES_BELOW, x * series, 1 - g.Exp(-x))
