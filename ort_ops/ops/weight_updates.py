"""SgdUpdate, MomentumUpdate and AdamUpdate: one step of an optimiser on one weight.

Each takes the weight, its optimiser state, Gradient and the float64 vector Scalars, and gives the next
weight and state. Scalars holds a gate, then the formula's settings in order; a gate of 0 changes nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Value, define, dims, idioms
from ort_ops.ir.operator import INTERNAL_DOMAIN, Operator, Port, check_rank, check_same_shape

# From the weight, its state and the gradient, all arrays or all values. `get(i)` is Scalars[i], and
# `get(i, True)` is one minus that, taken before rounding.
Formula = Callable[..., list[Any]]


def _sgd(get: Callable[..., Any], weight: Any, gradient: Any) -> list[Any]:
    scale, rate, decay = map(get, range(1, 4))
    return [weight - (gradient * scale + weight * decay) * rate]


def _momentum(get: Callable[..., Any], weight: Any, velocity: Any, gradient: Any) -> list[Any]:
    scale, rate, decay, momentum, gradient_share, velocity_share = map(get, range(1, 7))
    direction = gradient * scale + weight * decay
    velocity = velocity * momentum + direction
    return [weight - (direction * gradient_share + velocity * velocity_share) * rate, velocity]


def _adam(get: Callable[..., Any], weight: Any, mean: Any, square: Any, gradient: Any) -> list[Any]:
    scale, rate, decay, shrink, eps, beta1, beta2 = map(get, range(1, 8))
    direction = gradient * scale + weight * decay
    mean = mean * beta1 + direction * get(6, True)
    square = square * beta2 + direction * get(7, True) * direction
    root = square.builder.Sqrt(square) if isinstance(square, Value) else np.sqrt(square)
    return [weight * shrink - mean / (root + eps) * rate, mean, square]


def _operator(name: str, states: Sequence[str], formula: Formula, scalar_count: int) -> Operator:
    def check(*inputs: Any) -> None:
        weight, *others, scalars = inputs
        for label, tensor in zip((*states[1:], "Gradient"), others, strict=True):
            check_same_shape(label, tensor, "Weight", weight.shape)
        check_rank("Scalars", scalars, 1)
        if scalars.shape and dims.differ(scalars.shape[0], scalar_count):
            raise InputError(f"Scalars has {scalars.shape[0]} entries, but needs {scalar_count}.")

    def reference(*inputs: np.ndarray) -> Sequence[np.ndarray]:
        *tensors, scalars = inputs
        if not scalars[0]:
            return tensors[:-1]
        return formula(lambda index, rest=False: 1 - scalars[index] if rest else scalars[index], *tensors)

    def decompose(*inputs: Value) -> list[Value]:
        scalars, (weight, *others) = inputs[-1], map(idioms.widen, inputs[:-1])
        tensors = [weight, *(idioms.require_shape(x, weight, f"{name} needs tensors of one shape") for x in others)]
        settings = scalars.reshape(scalar_count)
        both = [settings.astype(weight), (1 - settings).astype(weight)]
        after = formula(lambda index, rest=False: both[rest][index], *tensors)
        closed = settings[0].equal(0)
        return [scalars.builder.Where(closed, old, new) for old, new in zip(tensors, after, strict=False)]

    return define(
        name,
        INTERNAL_DOMAIN,
        inputs=(*map(Port, states), Port("Gradient"), Port("Scalars", types=("float64",))),
        outputs=tuple(Port(f"Next{state}") for state in states),
        check=check,
        shapes=lambda weight, *_: [weight.shape] * len(states),
        reference=reference,
        decompose=decompose,
        repeats=True,
        in_place=len(states),
    )


SGD_UPDATE = _operator("SgdUpdate", ["Weight"], _sgd, 4)
MOMENTUM_UPDATE = _operator("MomentumUpdate", ["Weight", "Velocity"], _momentum, 7)
ADAM_UPDATE = _operator("AdamUpdate", ["Weight", "Mean", "Square"], _adam, 8)
