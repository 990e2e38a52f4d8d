"""The links that scale the learning rate."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any

import numpy as np

from ort_ops import arguments
from ort_ops.errors import InputError
from ort_ops.ir import Graph, Value
from ort_ops.onnx_io import export
from ort_ops.passes import globs
from ort_ops.step.layout import LEARNING_RATE, SCHEDULE_STEPS
from ort_ops.step.optimisers.link import Link, Part, Update, Weights


class Schedule(Link):
    @abstractmethod
    def _factor(self, update: Update) -> Value: ...

    def _apply(self, update: Update) -> Update:
        return replace(update, rate=update.rate * self._factor(update))


@dataclass(frozen=True)
class Warmup(Schedule):
    """Raises the learning rate in a line from 0, over `steps` updates."""

    steps: int

    def __post_init__(self) -> None:
        arguments.whole("steps", self.steps, 1)

    def _factor(self, update: Update) -> Value:
        return update.rate.builder.Min(update.done / self.steps, 1)


@dataclass(frozen=True)
class Decay(Schedule):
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
class Linear(Decay):
    """Lowers the learning rate in a straight line."""

    def _height(self, progress: Value) -> Value:
        return 1 - progress


@dataclass(frozen=True)
class Cosine(Decay):
    """Lowers the learning rate along half a cosine wave."""

    def _height(self, progress: Value) -> Value:
        # Not every ONNX Runtime has a float64 Cos.
        return (progress.builder.Sin((0.5 - progress) * math.pi) + 1) * 0.5


@dataclass(frozen=True)
class Rates(Link):
    """Multiplies the learning rate by a factor for each glob pattern. A weight takes the first that matches."""

    factors: Mapping[str, float]

    def __post_init__(self) -> None:
        if not isinstance(self.factors, Mapping):
            raise InputError(
                f"Rates takes a dict from patterns to factors, such as {{'head*': 10}}, not {self.factors!r}."
            )
        for pattern, factor in self.factors.items():
            arguments.number(f"Rates[{pattern!r}]", factor)

    def _apply(self, update: Update) -> Update:
        own = {
            name: float(self.factors[pattern])
            for pattern in reversed(list(self.factors))
            for name in globs.select([pattern], update.names, "Rates", "weight")
        }
        return replace(
            update, factors={**update.factors, **{name: own[name] * update.factors.get(name, 1) for name in own}}
        )


def describe(schedule: Schedule) -> dict[str, Any]:
    return {"class": type(schedule).__name__, **asdict(schedule)}  # type: ignore[call-overload]


def rate_at(described: Sequence[Mapping[str, Any]], state: Mapping[str, np.ndarray]) -> float:
    """The learning rate under these schedules, given the step's counters."""
    g, kinds = Graph(), {kind.__name__: kind for kind in (Warmup, Linear, Cosine)}
    given = {name: g.input(name, array.dtype, ()) for name, array in state.items()}
    update = Update(given, {}, {}, (), rate := given[LEARNING_RATE], rate, rate, rate)
    for fields in map(dict, described):
        update = kinds[fields.pop("class")](**fields)._apply(update)
    feeds = {given[name]: array for name, array in state.items()}
    return float(export.evaluate(g, feeds, [update.rate])[0] if described else state[LEARNING_RATE])
