"""A moving average of the weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ort_ops import arguments
from ort_ops.ops.weight_updates import SGD_UPDATE
from ort_ops.step.layout import AVERAGE, WEIGHT
from ort_ops.step.optimisers.link import Link, Part, Update, Weights


@dataclass(frozen=True)
class MovingAverage(Link):
    """Keeps the mean of the weights after each update, in which each counts `decay` times as much as the next.

    It is what `evaluate`, `predict`, `weights` and `export` then give.
    """

    decay: float = 0.999

    def __post_init__(self) -> None:
        arguments.number("decay", self.decay, above_zero=True, below=1)

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        return {AVERAGE + name: weight.copy() for name, weight in weights.items()}

    def _apply(self, update: Update) -> Update:
        share = (1 - self.decay) / (1 - float(self.decay) ** (update.done + 1))
        moving = update.scalars(-1, share, 1)  # average - (average - weight) * share
        averages = {
            AVERAGE + name: SGD_UPDATE(update.state[AVERAGE + name], update.changes[WEIGHT + name], moving)[0]
            for name in update.gradients
        }
        return replace(update, changes=update.changes | averages)
