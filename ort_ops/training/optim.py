"""Optimisers, with PyTorch's formulas, as links of a chain that runs inside the graph.

A link declares its state, then passes gradients and a learning rate on to the next one. There is no
branch in the graph: every change passes a gate, so that a step is one fixed sequence of kernels.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ort_ops.errors import InputError, nearest
from ort_ops.graph import dtypes, idioms
from ort_ops.graph.operator import Operator
from ort_ops.graph.value import Value
from ort_ops.ops.sum_of_squares import sums_of_squares
from ort_ops.ops.weight_updates import ADAM_UPDATE, MOMENTUM_UPDATE, SGD_UPDATE
from ort_ops.passes import patterns
from ort_ops.training import arguments
from ort_ops.training.layout import ACCUMULATED, COUNTED, LEARNING_RATE, SCHEDULE_STEPS, STATE, UPDATES, WEIGHT

Changes = dict[str, Value]  # the next values of some of the step's inputs
Weights = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Part:
    """The gradients of those terms of the loss that are means over one count, such as the tokens not ignored."""

    gradients: Mapping[str, Value]
    count: Value  # float64


def summed(parts: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
    totals: dict[str, Value] = {}
    for name, gradient in (item for part in parts for item in part.items()):
        totals[name] = totals[name] + gradient if name in totals else gradient
    return totals


@dataclass(frozen=True)
class Update:
    """What passes along the chain."""

    state: Mapping[str, Value]  # weights included, by input name
    names: Mapping[str, list[str]]  # for each weight, all that a pattern may match
    gradients: Mapping[str, Value]  # each still to be multiplied by `scale`
    parts: Sequence[Part]  # which add up to the batch's gradients
    squares: Value  # the sum of each one's squares
    scale: Value  # float64
    rate: Value  # float64
    go: Value  # a bool; while it is false, nothing may change

    @property
    def done(self) -> Value:
        """How many updates came before this one, as float64."""
        return self.state[UPDATES].astype(dtypes.DOUBLE)

    def scalars(self, *settings: Value | float) -> Value:
        """The gate and these settings, as an update operator takes them."""
        g = self.go.builder
        parts = [g.operand(each, like=self.rate) for each in (self.go.astype(dtypes.DOUBLE), *settings)]
        return g.Concat(*(part.reshape(1) for part in parts), axis=0)


def _zeros(slot: str, weights: Weights) -> dict[str, np.ndarray]:
    return {f"{STATE}{slot}/{name}": np.zeros(weight.shape, weight.dtype) for name, weight in weights.items()}


class Link(ABC):
    """Base of everything that `chain` takes."""

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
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

    @property
    @abstractmethod
    def _operator(self) -> tuple[Operator, Sequence[str]]:
        """What updates a weight, and the slots of state that it takes after the weight."""

    @abstractmethod
    def _settings(self, update: Update) -> Callable[[float], Sequence[Value | float]]:
        """The operator's settings after `scale`, as a function of the weight decay."""

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        return {name: zeros for slot in self._operator[1] for name, zeros in _zeros(slot, weights).items()}

    def _apply(self, update: Update, proceed: Callable[[Update], Changes]) -> Changes:
        exempt = patterns.select(self.no_decay, update.names, "no_decay", "weight")
        (operator, slots), settings = self._operator, self._settings(update)
        scalars = {decay: update.scalars(update.scale, *settings(decay)) for decay in {0.0, float(self.weight_decay)}}
        changes = {UPDATES: update.state[UPDATES] + update.go.astype(dtypes.INT64)}
        for name, gradient in update.gradients.items():
            held = [WEIGHT + name, *(f"{STATE}{slot}/{name}" for slot in slots)]
            chosen = scalars[0.0 if name in exempt else float(self.weight_decay)]
            changes.update(zip(held, operator(*(update.state[each] for each in held), gradient, chosen), strict=True))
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

    @property
    def _operator(self) -> tuple[Operator, Sequence[str]]:
        return (MOMENTUM_UPDATE, ["momentum"]) if self.momentum else (SGD_UPDATE, [])

    def _settings(self, update: Update) -> Callable[[float], Sequence[Value | float]]:
        shares = (1, self.momentum) if self.nesterov else (0, 1)
        return lambda decay: [update.rate, decay, *([self.momentum, *shares] if self.momentum else [])]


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

    @property
    def _operator(self) -> tuple[Operator, Sequence[str]]:
        return ADAM_UPDATE, ["mean", "square"]

    def _settings(self, update: Update) -> Callable[[float], Sequence[Value | float]]:
        count = update.done + 1
        first, second = (1 - float(beta) ** count for beta in self.betas)
        root = update.rate.builder.Sqrt(second)
        rate, floor = update.rate * root / first, root * self.eps  # these hold both bias corrections
        return lambda decay: [rate, *self._decay_and_shrink(update.rate, decay), floor, *self.betas]

    def _decay_and_shrink(self, rate: Value, decay: float) -> Sequence[Value | float]:
        return decay, 1


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly."""

    weight_decay: float = 0.01

    def _decay_and_shrink(self, rate: Value, decay: float) -> Sequence[Value | float]:
        return 0, 1 - rate * decay if decay else 1


@dataclass(frozen=True)
class ClipByGlobalNorm(Link):
    """Scales all gradients down together, so that their joint norm is at most `max_norm`."""

    max_norm: float

    def __post_init__(self) -> None:
        arguments.number("max_norm", self.max_norm, above_zero=True)

    def _apply(self, update: Update, proceed: Callable[[Update], Changes]) -> Changes:
        g = update.rate.builder
        norm = g.Sqrt(update.squares.sum()) * update.scale
        return proceed(replace(update, scale=update.scale * g.Min(float(self.max_norm) / (norm + 1e-6), 1)))


@dataclass(frozen=True)
class Accumulate(Link):
    """Passes on the gradient of every `batches` batches, as if they were one; in between, the weights stay."""

    batches: int

    def __post_init__(self) -> None:
        arguments.whole("batches", self.batches, 1)

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        state = {ACCUMULATED: np.array(0, np.int64), COUNTED: np.zeros(len(parts))}
        for index, part in enumerate(parts):
            state |= _zeros(_sum_slot(index), {name: weights[name] for name in part.gradients})
        return state

    def _apply(self, update: Update, proceed: Callable[[Update], Changes]) -> Changes:
        g, state = update.go.builder, update.state
        batches = state[ACCUMULATED] + update.go.astype(dtypes.INT64)
        counts = g.Concat(*(part.count.reshape(1) for part in update.parts), axis=0)
        counted = state[COUNTED] + idioms.masked(counts, update.go)
        sums: list[dict[str, Value]] = []
        for index, part in enumerate(update.parts):
            # Descent at the rate -1 adds a gradient to its sum; at the rate 1, it takes a sum from itself.
            adding, slot = update.scalars(update.scale * part.count, -1, 0), f"{STATE}{_sum_slot(index)}/"
            sums.append(
                {name: SGD_UPDATE(state[slot + name], each, adding)[0] for name, each in part.gradients.items()}
            )
        means, scale = _means(sums, 1 / g.Where(counted > 0, counted, 1))
        squares = sums_of_squares(list(means.values()))
        passed = replace(update, gradients=means, squares=squares, scale=scale, go=batches >= int(self.batches))
        changes, clearing = proceed(passed), passed.scalars(1, 1, 0)
        for index, held in enumerate(sums):
            changes |= {f"{STATE}{_sum_slot(index)}/{name}": SGD_UPDATE(x, x, clearing)[0] for name, x in held.items()}
        return {**changes, ACCUMULATED: g.Where(passed.go, 0, batches), COUNTED: g.Where(passed.go, 0, counted)}


def _sum_slot(part: int) -> str:
    return f"sum.{part}" if part else "sum"


def _means(sums: Sequence[Mapping[str, Value]], shares: Value) -> tuple[Mapping[str, Value], Value]:
    """Each part's sums times its share, added up: as gradients, and the scale that they still need."""
    if len(sums) == 1:
        return sums[0], shares[0]
    scaled = [{name: x * shares[index].astype(x) for name, x in held.items()} for index, held in enumerate(sums)]
    return summed(scaled), shares.builder.constant(1, dtypes.DOUBLE)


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

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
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

    def initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        state = {UPDATES: np.array(0, np.int64), LEARNING_RATE: np.array(self.lr, np.float64)}
        for link in self.links:
            state |= link._initial_state(weights, parts)
        return state

    def changes(self, update: Update, position: int = 0) -> Changes:
        return self.links[position]._apply(update, partial(self.changes, position=position + 1))

    @property
    def batches_per_update(self) -> int:
        return next((int(link.batches) for link in self.links if isinstance(link, Accumulate)), 1)

    @property
    def ends_at_zero(self) -> bool:
        return any(isinstance(link, _Decay) and not link.final for link in self.links)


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
