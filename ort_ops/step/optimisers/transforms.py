"""The optimisers that are written as transforms. Descent follows each, with a weight decay that is decoupled."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ort_ops import arguments
from ort_ops.errors import InputError
from ort_ops.ir import Kind, Value
from ort_ops.ir.idioms import zeros_like
from ort_ops.passes import globs
from ort_ops.passes.model.weights import Initializer
from ort_ops.step.optimisers.rules import SGD
from ort_ops.step.optimisers.transform import State, Transform, lerp, sign

_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5


@dataclass(frozen=True)
class Optimiser(Transform):
    """A transform that also ends its chain. `no_decay` holds glob patterns, as `frozen` does."""

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    no_decay: globs.Patterns | None = None

    def __post_init__(self) -> None:
        self._descent()
        for name, value in vars(self).items():
            if name == "betas" and (not isinstance(value, tuple | list) or len(value) != 2):
                raise InputError(f"betas is {value!r}, but must be two numbers.")
            for number in value if name == "betas" else [value] * (name in ("alpha", "momentum")):
                arguments.number(name, number, below=1)
            if name in ("eps", "clip_threshold", "least_scale"):
                arguments.number(name, value, above_zero=True)

    def _descent(self) -> SGD:
        return SGD(self.lr, weight_decay=self.weight_decay, no_decay=self.no_decay)


def _sqrt(x: Value) -> Value:
    return x.builder.Sqrt(x)


def _rms(x: Value) -> Value:
    return _sqrt((x * x).mean())


def _count(weight: Value) -> Value:
    return weight.builder.operand(0, like=weight)


@dataclass(frozen=True, kw_only=True)
class RMSprop(Optimiser):
    """Divides by the root of a moving mean of the squares (Tieleman and Hinton, 2012)."""

    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0

    def init(self, weight: Value) -> State:
        return {slot: zeros_like(weight) for slot in ["square", *["momentum"] * bool(self.momentum)]}

    def update(self, gradient: Value, state: State) -> tuple[Value, State]:
        square = lerp(gradient * gradient, state["square"], self.alpha)
        direction = gradient / (_sqrt(square) + self.eps)
        if not self.momentum:
            return direction, {"square": square}
        direction = state["momentum"] * self.momentum + direction
        return direction, {"square": square, "momentum": direction}


@dataclass(frozen=True)
class Lion(Optimiser):
    """Moves each number by the rate, along the sign of a momentum (Chen et al., 2023)."""

    lr: float = 1e-4
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.99)

    def init(self, weight: Value) -> State:
        return {"momentum": zeros_like(weight)}

    def update(self, gradient: Value, state: State) -> tuple[Value, State]:
        momentum, (beta1, beta2) = state["momentum"], self.betas
        return sign(lerp(gradient, momentum, beta1)), {"momentum": lerp(gradient, momentum, beta2)}


@dataclass(frozen=True)
class _Adam(Transform):
    betas: tuple[float, float]
    eps: float

    def init(self, weight: Value) -> State:
        return {"mean": zeros_like(weight), "square": zeros_like(weight), "count": _count(weight)}

    def update(self, gradient: Value, state: State) -> tuple[Value, State]:
        (beta1, beta2), count = map(float, self.betas), state["count"] + 1
        mean, square = lerp(gradient, state["mean"], beta1), lerp(gradient * gradient, state["square"], beta2)
        direction = mean / (1 - beta1**count) / (_sqrt(square / (1 - beta2**count)) + self.eps)
        return direction, {"mean": mean, "square": square, "count": count}


@dataclass(frozen=True, kw_only=True)
class Muon(Optimiser):
    """Orthogonalises the momentum of each layer's matrix (Jordan et al., 2024). Tables and vectors take Adam's update.

    The result is scaled to the size of Adam's (Liu et al., 2025), so that one rate serves both.
    """

    momentum: float = 0.95
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _for_weight(self, entry: Initializer) -> Transform:
        is_matrix = sum(size > 1 for size in entry.tensor.shape.numpy()) > 1
        is_table = any(node.traits.kind is Kind.SELECTION for node, _ in entry.uses)
        return self if is_matrix and not is_table else _Adam(self.betas, self.eps)

    def init(self, weight: Value) -> State:
        return {"momentum": zeros_like(weight)}

    def update(self, gradient: Value, state: State) -> tuple[Value, State]:
        momentum, shape = lerp(gradient, state["momentum"], self.momentum), _sizes(state["weight"])
        rows = next(size for size in shape if size > 1)
        columns = math.prod(shape) // rows
        x = lerp(gradient, momentum, self.momentum).reshape(rows, columns)
        x = x.transpose() if rows > columns else x
        x, (a, b, c) = x / x.builder.Max(_sqrt((x * x).sum()), 1e-7), _NEWTON_SCHULZ
        for _ in range(_NEWTON_SCHULZ_STEPS):
            gram = x @ x.transpose()
            x = x * a + (gram * b + (gram @ gram) * c) @ x
        x = x.transpose() if rows > columns else x
        return x.reshape(shape) * (0.2 * math.sqrt(max(rows, columns))), {"momentum": momentum}


def _sizes(weight: Value) -> list[Any]:
    return list(weight.shape or ())


@dataclass(frozen=True)
class Adafactor(Optimiser):
    """Keeps only a row and a column of mean squares for each matrix (Shazeer and Stern, 2018).

    The rate is relative: an update's size is `lr` times the weight's root mean square, or times `least_scale`.
    """

    lr: float = 1e-2
    _: KW_ONLY
    eps: float = 1e-30
    least_scale: float = 1e-3
    clip_threshold: float = 1.0

    def init(self, weight: Value) -> State:
        zeros = zeros_like(weight)
        factored = {"rows": zeros.sum(-1, True), "columns": zeros.sum(-2, True)} if (weight.rank or 0) > 1 else None
        return {"count": _count(weight), **(factored or {"square": zeros})}

    def update(self, gradient: Value, state: State) -> tuple[Value, State]:
        g, count, squares = gradient.builder, state["count"] + 1, gradient * gradient + self.eps
        if "square" in state:
            after = {"square": lerp(state["square"], squares, count**-0.8)}
            direction = gradient / _sqrt(after["square"])
        else:
            sides = (("rows", -1), ("columns", -2))
            after = {slot: lerp(state[slot], squares.mean(axis, True), count**-0.8) for slot, axis in sides}
            direction = gradient / _sqrt(after["rows"] / after["rows"].mean(-2, True)) / _sqrt(after["columns"])
        size = g.Max(_rms(state["weight"]), self.least_scale) / g.Max(_rms(direction) / self.clip_threshold, 1)
        return direction * size, {**after, "count": count}
