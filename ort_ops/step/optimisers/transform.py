"""Optimisers that users write: `init` and `update` on graph values, as in Optax."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Value, dims, dtypes, idioms
from ort_ops.onnx_io import export
from ort_ops.ops.sum_of_squares import sums_of_squares
from ort_ops.passes.model.weights import Initializer
from ort_ops.step import status
from ort_ops.step.layout import WEIGHT
from ort_ops.step.optimisers.link import Link, Part, Update, Weights

State = dict[str, Value]
_WEIGHT = "weight"
_BAD_DIRECTION = " gives '{weight}' an update that is not finite ({found:g}). Look for a division by 0 in its `update`."


class Transform(ABC):
    """Turns each weight's gradient into a direction, which the next link of the chain takes for the gradient."""

    def init(self, weight: Value) -> State:
        """The first state that is kept for this weight."""
        return {}

    @abstractmethod
    def update(self, gradient: Value, state: State) -> tuple[Value, State]:
        """The direction, and the next value of each entry that `init` gave. `state["weight"]` is the weight."""

    def _for_weight(self, entry: Initializer) -> Transform:
        return self


def sign(x: Value) -> Value:
    return x.builder.Sign(x)


def lerp(start: Value, end: Value, share: Value | float) -> Value:
    """`start` at a share of 0, and `end` at 1."""
    return start + (end - start) * share


@dataclass(frozen=True)
class TransformLink(Link):
    transform: Transform
    prefix: str = ""  # of its state's names
    by_weight: Mapping[str, Transform] | None = None

    def __str__(self) -> str:
        return type(self.transform).__name__

    def _for_weights(self, entries: Sequence[Initializer]) -> Link:
        return replace(self, by_weight={entry.name: self.transform._for_weight(entry) for entry in entries})

    def _of(self, name: str) -> Transform:
        return (self.by_weight or {}).get(name, self.transform)

    def _initial_state(self, weights: Weights, parts: Sequence[Part]) -> dict[str, np.ndarray]:
        g = type(parts[0].count.builder)()
        given = {name: g.input(f"w{index}", x.dtype, x.shape) for index, (name, x) in enumerate(weights.items())}
        first = {
            f"{self.prefix}{slot}/{name}": value
            for name, weight in given.items()
            for slot, value in self._checked("init", self._of(name).init(weight)).items()
        }
        arrays = export.evaluate(g, {given[name]: weights[name] for name in given}, [*first.values()]) if first else []
        return dict(zip(first, arrays, strict=True))

    def _apply(self, update: Update) -> Update:
        held: dict[str, State] = {name: {} for name in update.gradients}
        for key in (key for key in update.state if key.startswith(self.prefix)):
            slot, _, name = key.removeprefix(self.prefix).partition("/")
            held[name][slot] = update.state[key]
        directions, ungated = {}, dict(update.ungated)
        for name, gradient in update.gradients.items():
            weight = update.state[WEIGHT + name]
            results = self._of(name).update(gradient * update.scale.astype(gradient), {**held[name], _WEIGHT: weight})
            if not isinstance(results, tuple) or len(results) != 2 or not isinstance(results[1], Mapping):
                raise InputError(f"{self}.update must return the direction and the next state, which is a dict.")
            after = self._checked("update", {slot: value for slot, value in results[1].items() if slot != _WEIGHT})
            if after.keys() != held[name].keys():
                raise InputError(f"{self}.update gives the state {list(after)}, but init gave {list(held[name])}.")
            directions[name] = self._like(weight, results[0], f"the direction of {name!r}")
            for slot, before in held[name].items():
                ungated[f"{self.prefix}{slot}/{name}"] = self._like(before, after[slot], f"{slot!r} of {name!r}")
        squares, g = sums_of_squares(list(directions.values())), update.go.builder
        check = status.finite_check(status.literal(self) + _BAD_DIRECTION, squares)
        check = replace(check, bad=check.bad & update.go)
        return replace(
            update,
            gradients=directions,
            squares=squares,
            scale=g.constant(1, dtypes.DOUBLE),
            go=update.go & idioms.count(check.bad).equal(0),
            ungated=ungated,
            checks=[*update.checks, check],
        )

    def _checked(self, method: str, state: Any) -> State:
        entries = state.items() if isinstance(state, Mapping) else [(None, None)]
        if not all(isinstance(slot, str) and slot.isidentifier() and isinstance(x, Value) for slot, x in entries):
            raise InputError(f"{self}.{method} must give its state as a dict of graph values, named like variables.")
        if _WEIGHT in state:
            raise InputError(f"{self}.init gives {_WEIGHT!r}, under which `update` finds the weight. Rename it.")
        return dict(state)

    def _like(self, wanted: Value, given: Any, what: str) -> Value:
        if not isinstance(given, Value) or given.dtype != wanted.dtype or dims.shapes_differ(given.shape, wanted.shape):
            needed = f"{dtypes.show(wanted.dtype)}{dims.show(wanted.shape)}"
            raise InputError(f"{self}.update gives {given!r} for {what}, but that must be a graph value, {needed}.")
        return given
