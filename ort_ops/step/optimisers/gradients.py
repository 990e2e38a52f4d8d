"""The links that treat all gradients together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ort_ops import arguments
from ort_ops.ir import Value, dtypes, idioms
from ort_ops.ops.sum_of_squares import sums_of_squares
from ort_ops.ops.weight_updates import SGD_UPDATE
from ort_ops.step.layout import ACCUMULATED, COUNTED, STATE
from ort_ops.step.optimisers.link import Link, Part, Update, Weights, summed, zeros


@dataclass(frozen=True)
class ClipByGlobalNorm(Link):
    """Scales all gradients down together, so that their joint norm is at most `max_norm`."""

    max_norm: float

    def __post_init__(self) -> None:
        arguments.number("max_norm", self.max_norm, above_zero=True)

    def _apply(self, update: Update) -> Update:
        g = update.rate.builder
        norm = g.Sqrt(update.squares.sum()) * update.scale
        return replace(update, scale=update.scale * g.Min(float(self.max_norm) / (norm + 1e-6), 1))


@dataclass(frozen=True)
class Accumulate(Link):
    """Passes on the gradient of every `batches` batches, as if they were one; in between, the weights stay."""

    batches: int

    def __post_init__(self) -> None:
        arguments.whole("batches", self.batches, 1)

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        state = {ACCUMULATED: np.array(0, np.int64), COUNTED: np.zeros(len(parts))}
        for index, part in enumerate(parts):
            state |= zeros(_sum_slot(index), {name: weights[name] for name in part.gradients})
        return state

    def _apply(self, update: Update) -> Update:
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
        changes = {ACCUMULATED: g.Where(passed.go, 0, batches), COUNTED: g.Where(passed.go, 0, counted)}
        clearing = passed.scalars(1, 1, 0)
        for index, held in enumerate(sums):
            changes |= {f"{STATE}{_sum_slot(index)}/{name}": SGD_UPDATE(x, x, clearing)[0] for name, x in held.items()}
        return replace(passed, changes=update.changes | changes)


def _sum_slot(part: int) -> str:
    return f"sum.{part}" if part else "sum"


def _means(sums: Sequence[Mapping[str, Value]], shares: Value) -> tuple[Mapping[str, Value], Value]:
    """Each part's sums times its share, added up: as gradients, and the scale that they still need."""
    if len(sums) == 1:
        return sums[0], shares[0]
    scaled = [{name: x * shares[index].astype(x) for name, x in held.items()} for index, held in enumerate(sums)]
    return summed(scaled), shares.builder.constant(1, dtypes.DOUBLE)
