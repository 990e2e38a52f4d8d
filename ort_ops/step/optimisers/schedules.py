"""The links that scale the learning rate."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from ort_ops import arguments
from ort_ops.ir import Value
from ort_ops.step.layout import SCHEDULE_STEPS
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
