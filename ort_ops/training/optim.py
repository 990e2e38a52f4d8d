"""Optimisers, with PyTorch's formulas, as links of a chain that runs inside the graph.

A link declares its state, then passes gradients and a learning rate on to the next one.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np

from ort_ops.errors import InputError, nearest
from ort_ops.graph import dtypes, idioms
from ort_ops.graph.value import Value
from ort_ops.passes import patterns
from ort_ops.training import arguments
from ort_ops.training.layout import LEARNING_RATE, SCHEDULE_STEPS, STATE, UPDATES, WEIGHT

Changes = dict[str, Value]  # the next values of some of the step's inputs
Weights = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Update:
    """What passes along the chain."""

    state: Mapping[str, Value]  # weights included, by input name
    names: Mapping[str, list[str]]  # for each weight, all that a pattern may match
    gradients: Mapping[str, Value]
    rate: Value  # float64

    @property
    def done(self) -> Value:
        """How many updates came before this one, as float64."""
        return self.state[UPDATES].astype(dtypes.DOUBLE)


def either(
    condition: Value, state: Mapping[str, Value], then: Callable[[], Changes], otherwise: Callable[[], Changes] = dict
) -> Changes:
    """The whole next state, from one of two functions. The other one's nodes do not run."""

    def branch(changes: Callable[[], Changes]) -> Callable[[], list[Value]]:
        return lambda: list({**state, **changes()}.values())

    branches = {"then_branch": branch(then), "else_branch": branch(otherwise)}
    outputs = condition.builder.node("If", [condition], branches, len(state)).outputs
    for output, before in zip(outputs, state.values(), strict=True):
        output.shape = before.shape
    return dict(zip(state, outputs, strict=True))


def _zeros(slot: str, weights: Weights) -> dict[str, np.ndarray]:
    return {f"{STATE}{slot}/{name}": np.zeros(weight.shape, weight.dtype) for name, weight in weights.items()}


class Link(ABC):
    """Base of everything that `chain` takes."""

    def _initial_state(self, weights: Weights) -> dict[str, np.ndarray]:
        return {}

    @abstractmethod
    def _apply(self, update: Update, proceed: Callable[[Update], Changes]) -> Changes: ...


@dataclass(frozen=True)
class _Rule(Link):
    """The link that changes the weights. `no_decay` holds glob patterns, as `frozen` does."""

    lr: float = 1e-3
    _: KW_ONLY
    weight_decay: float = 0.0
    no_decay: patterns.Patterns | None = None

    def __post_init__(self) -> None:
        arguments.number("lr", self.lr)
        arguments.number("weight_decay", self.weight_decay)
        object.__setattr__(self, "no_decay", tuple(patterns.listed(self.no_decay, "no_decay")))

    @abstractmethod
    def _changes(self, update: Update, name: str, decay: float, scalars: Sequence[Value]) -> Changes: ...

    def _scalars(self, update: Update) -> list[Value]:
        """Float64 numbers that serve all weights."""
        return [update.rate]

    def _apply(self, update: Update, proceed: Callable[[Update], Changes]) -> Changes:
        exempt = patterns.select(self.no_decay, update.names, "no_decay", "weight")
        exact = self._scalars(update)
        scalars = {dtype: [each.astype(dtype) for each in exact] for dtype in (dtypes.FLOAT, dtypes.DOUBLE)}
        changes = {UPDATES: update.state[UPDATES] + 1}
        for name, gradient in update.gradients.items():
            decay = 0.0 if name in exempt else self.weight_decay
            changes |= self._changes(update, name, decay, scalars[gradient.dtype or dtypes.FLOAT])
        return changes


@dataclass(frozen=True, kw_only=True)
class SGD(_Rule):
    """Gradient descent, with momentum if asked for."""

    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not arguments.number("momentum", self.momentum, most=1) and self.nesterov:
            raise InputError("nesterov needs a momentum above 0.")

    def _initial_state(self, weights: Weights) -> dict[str, np.ndarray]:
        return _zeros("momentum", weights) if self.momentum else {}

    def _changes(self, update: Update, name: str, decay: float, scalars: Sequence[Value]) -> Changes:
        weight, direction, changes = update.state[WEIGHT + name], update.gradients[name], {}
        if decay:
            direction = direction + weight * decay
        if self.momentum:
            slot = f"{STATE}momentum/{name}"
            velocity = changes[slot] = update.state[slot] * self.momentum + direction
            direction = direction + velocity * self.momentum if self.nesterov else velocity
        return {**changes, WEIGHT + name: weight - direction * scalars[0]}


@dataclass(frozen=True, kw_only=True)
class Adam(_Rule):
    """Adam. Its weight decay is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise InputError(f"betas is {self.betas!r}, but must be two numbers.")
        for index, beta in enumerate(self.betas):
            arguments.number(f"betas[{index}]", beta, below=1)
        arguments.number("eps", self.eps, above_zero=True)

    def _initial_state(self, weights: Weights) -> dict[str, np.ndarray]:
        return _zeros("mean", weights) | _zeros("square", weights)

    def _scalars(self, update: Update) -> list[Value]:
        first, second = (1 - float(beta) ** (update.done + 1) for beta in self.betas)
        # Moving both bias corrections into scalars saves a pass over every weight.
        root = update.rate.builder.Sqrt(second)
        return [update.rate * root / first, root * self.eps, 1 - update.rate * self.weight_decay]

    def _decayed(self, weight: Value, gradient: Value, decay: float, shrink: Value) -> tuple[Value, Value]:
        return weight, gradient + weight * decay

    def _changes(self, update: Update, name: str, decay: float, scalars: Sequence[Value]) -> Changes:
        (first, second), (size, floor, shrink) = self.betas, scalars
        weight, gradient = update.state[WEIGHT + name], update.gradients[name]
        if decay:
            weight, gradient = self._decayed(weight, gradient, decay, shrink)
        mean_slot, square_slot = f"{STATE}mean/{name}", f"{STATE}square/{name}"
        mean = update.state[mean_slot] * first + gradient * (1 - first)
        square = update.state[square_slot] * second + gradient * (1 - second) * gradient
        moved = weight - mean / (weight.builder.Sqrt(square) + floor) * size
        return {mean_slot: mean, square_slot: square, WEIGHT + name: moved}


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    weight_decay: float = 0.01

    def _decayed(self, weight: Value, gradient: Value, decay: float, shrink: Value) -> tuple[Value, Value]:
        return weight * shrink, gradient


@dataclass(frozen=True)
class ClipByGlobalNorm(Link):
    """Scales all gradients down together, so that their joint norm is at most `max_norm`."""

    max_norm: float

    def __post_init__(self) -> None:
        arguments.number("max_norm", self.max_norm, above_zero=True)

    def _apply(self, update: Update, proceed: Callable[[Update], Changes]) -> Changes:
        g = update.rate.builder
        # In float32, the squares of the large gradients that most need clipping would overflow.
        squares = (g.ReduceSumSquare(each.astype(dtypes.DOUBLE), keepdims=0) for each in update.gradients.values())
        factor = g.Min(float(self.max_norm) / (g.Sqrt(reduce(Value.__add__, squares)) + 1e-6), 1)
        clipped = {name: each * factor.astype(each) for name, each in update.gradients.items()}
        return proceed(replace(update, gradients=clipped))


@dataclass(frozen=True)
class Accumulate(Link):
    """Passes on the mean gradient of every `batches` batches; between those, the weights stay as they are."""

    batches: int

    def __post_init__(self) -> None:
        arguments.whole("batches", self.batches, 1)

    def _initial_state(self, weights: Weights) -> dict[str, np.ndarray]:
        return {f"{STATE}accumulated": np.array(0, np.int64), **_zeros("sum", weights)}

    def _apply(self, update: Update, proceed: Callable[[Update], Changes]) -> Changes:
        counter, slots = f"{STATE}accumulated", {name: f"{STATE}sum/{name}" for name in update.gradients}
        count = update.state[counter] + 1
        sums = {slot: update.state[slot] + update.gradients[name] for name, slot in slots.items()}

        def release() -> Changes:
            means = {name: sums[slot] / int(self.batches) for name, slot in slots.items()}
            cleared = {slot: idioms.zeros_like(update.state[slot]) for slot in (counter, *sums)}
            return proceed(replace(update, gradients=means)) | cleared

        return either(count >= int(self.batches), update.state, release, lambda: {counter: count, **sums})


class _Schedule(Link):
    @abstractmethod
    def _factor(self, update: Update) -> Value: ...

    def _apply(self, update: Update, proceed: Callable[[Update], Changes]) -> Changes:
        return proceed(replace(update, rate=update.rate * self._factor(update)))


@dataclass(frozen=True)
class Warmup(_Schedule):
    """Raises the learning rate in a line from 0, over `steps` updates."""

    steps: int

    def __post_init__(self) -> None:
        arguments.whole("steps", self.steps, 1)

    def _factor(self, update: Update) -> Value:
        return update.rate.builder.Min(update.done / self.steps, 1)


@dataclass(frozen=True)
class _Decay(_Schedule):
    """After `warmup` updates, falls to `final` times the learning rate at update `steps`, and stays there.

    Without `steps`, that is the end of the first `fit`.
    """

    steps: int | None = None
    _: KW_ONLY
    warmup: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        arguments.number("final", self.final)
        arguments.whole("warmup", self.warmup)
        if self.steps is not None:
            arguments.whole("steps, which includes the warm-up,", self.steps, self.warmup + 1)

    @abstractmethod
    def _height(self, progress: Value) -> Value:
        """From 1 at progress 0 to 0 at progress 1."""

    def _initial_state(self, weights: Weights) -> dict[str, np.ndarray]:
        return {SCHEDULE_STEPS: np.array(self.steps or 0, np.int64)}

    def _factor(self, update: Update) -> Value:
        g, done = update.rate.builder, update.done
        length = g.Max(update.state[SCHEDULE_STEPS].astype(done) - self.warmup, 1)
        falling = self._height(g.Min((done - self.warmup) / length, 1)) * (1 - self.final) + self.final
        return g.Where(done < self.warmup, done / self.warmup, falling) if self.warmup else falling


@dataclass(frozen=True)
class Linear(_Decay):
    """Lowers the learning rate in a straight line."""

    def _height(self, progress: Value) -> Value:
        return 1 - progress


@dataclass(frozen=True)
class Cosine(_Decay):
    """Lowers the learning rate along half a cosine wave."""

    def _height(self, progress: Value) -> Value:
        # Not every ONNX Runtime has a float64 Cos.
        return (progress.builder.Sin((0.5 - progress) * math.pi) + 1) * 0.5


@dataclass(frozen=True)
class Chain:
    """Links in the order they apply. The last one changes the weights."""

    links: tuple[Link, ...]
    lr: float

    def initial_state(self, weights: Weights) -> dict[str, np.ndarray]:
        state = {UPDATES: np.array(0, np.int64), LEARNING_RATE: np.array(self.lr, np.float64)}
        for link in self.links:
            state |= link._initial_state(weights)
        return state

    def changes(self, update: Update, position: int = 0) -> Changes:
        return self.links[position]._apply(update, partial(self.changes, position=position + 1))

    @property
    def batches_per_update(self) -> int:
        return next((int(link.batches) for link in self.links if isinstance(link, Accumulate)), 1)


NAMED: dict[str, type[_Rule]] = {"sgd": SGD, "adam": Adam, "adamw": AdamW}


def chain(*links: Link | Chain | str) -> Chain:
    """One optimiser from several links: what treats gradients, in order, then SGD, Adam or AdamW.

    Schedules may stand anywhere, and multiply.
    """
    flat: list[Link] = []
    for link in links:
        if isinstance(link, str):
            if link not in NAMED:
                raise InputError(f"There is no optimiser {link!r}. {nearest(link, NAMED)}")
            link = NAMED[link]()
        if not isinstance(link, Link | Chain):
            raise InputError(f"{link!r} is no optimiser. Use a name, or an instance from ort_ops.optim.")
        flat.extend(link.links if isinstance(link, Chain) else [link])
    rules = [link for link in flat if isinstance(link, _Rule)]
    if len(rules) != 1:
        raise InputError(
            f"An optimiser needs exactly one of SGD, Adam and AdamW, but has {len(rules)}. See optim.chain."
        )
    others = [link for link in flat if not isinstance(link, _Schedule)]
    if others[-1] is not rules[0]:
        raise InputError(f"{type(others[-1]).__name__} treats gradients, so put it before {type(rules[0]).__name__}.")
    for kind, label in ((Accumulate, "Accumulate"), (_Decay, "of Cosine and Linear")):
        if sum(isinstance(link, kind) for link in flat) > 1:
            raise InputError(f"A chain takes only one {label}.")
    return Chain((*(link for link in flat if link is not rules[0]), rules[0]), rules[0].lr)


def resolve(optimizer: Any, lr: float | None) -> Chain:
    """What the options `optimizer` and `lr` stand for."""
    found = chain(optimizer)
    return found if lr is None else replace(found, lr=arguments.number("lr", lr))
