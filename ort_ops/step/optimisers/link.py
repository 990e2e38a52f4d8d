"""A link of an optimiser declares its state, then passes gradients and a learning rate on to the next one.

There is no branch in the graph: every change passes a gate, so that a step is one fixed sequence of kernels.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ort_ops.ir import Value, ValueCheck, dtypes
from ort_ops.passes.model.weights import Initializer
from ort_ops.step.layout import STATE, UPDATES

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
    changes: Changes = field(default_factory=dict)
    ungated: Changes = field(default_factory=dict)  # changes that the last link has yet to pass through the gate
    checks: Sequence[ValueCheck] = ()  # for the status; what they find has closed the gate
    factors: Mapping[str, float] = field(default_factory=dict)  # of the rate, for the weights that have their own

    @property
    def done(self) -> Value:
        """How many updates came before this one, as float64."""
        return self.state[UPDATES].astype(dtypes.DOUBLE)

    def scalars(self, *settings: Value | float) -> Value:
        """The gate and these settings, as an update operator takes them."""
        g = self.go.builder
        parts = [g.operand(each, like=self.rate) for each in (self.go.astype(dtypes.DOUBLE), *settings)]
        return g.Concat(*(part.reshape(1) for part in parts), axis=0)


def zeros(slot: str, weights: Weights) -> dict[str, np.ndarray]:
    return {f"{STATE}{slot}/{name}": np.zeros(weight.shape, weight.dtype) for name, weight in weights.items()}


class Link(ABC):
    """Base of everything that `chain` takes."""

    def _for_weights(self, entries: Sequence[Initializer]) -> Link:
        """The link, once it knows the model."""
        return self

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        return {}

    @abstractmethod
    def _apply(self, update: Update) -> Update: ...
