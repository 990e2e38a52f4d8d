"""What all losses share. Each adds its nodes to a graph, in at least float32, and gives a mean."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np

from ort_ops import arguments
from ort_ops.errors import InputError, ModelError
from ort_ops.ir import Value, ValueCheck, dims, dtypes, idioms
from ort_ops.passes.model.probabilities import are_probabilities, as_logits
from ort_ops.step.objective import Objective, Term
from ort_ops.step.status import literal
from ort_ops.target import Target


class Loss(ABC):
    """Base of the losses. They add up, each with a factor: `CrossEntropy() + 0.5 * MSE(...)`."""

    @property
    def _reads_tokens(self) -> bool:
        """Whether it needs a language model without its caches."""
        return False

    @abstractmethod
    def _terms(self, objective: Objective) -> list[Term]: ...

    def __add__(self, other: Loss) -> Loss:
        return _Sum(((1.0, self), (1.0, other))) if isinstance(other, Loss) else NotImplemented

    def __radd__(self, other: int) -> Loss:
        return self if other == 0 else NotImplemented  # sum() starts from 0

    def __mul__(self, factor: float) -> Loss:
        if not isinstance(factor, Real) or not math.isfinite(factor):
            raise InputError(f"A loss can be multiplied only by a finite number, not by {factor!r}.")
        return _Sum(((float(factor), self),))

    __rmul__ = __mul__


@dataclass(frozen=True)
class _Sum(Loss):
    parts: tuple[tuple[float, Loss], ...]

    @property
    def _reads_tokens(self) -> bool:
        return any(loss._reads_tokens for _, loss in self.parts)

    def _terms(self, objective: Objective) -> list[Term]:
        parts = ((factor, term) for factor, loss in self.parts for term in loss._terms(objective))
        return [replace(term, mean=term.mean * factor) for factor, term in parts]


@dataclass(frozen=True, kw_only=True)
class Named(Loss):
    """`sample_weight` adds an input with one weight for each row: True names it "sample_weight"."""

    output: str | None = None
    target: str = "target"
    sample_weight: bool | str = False

    def _row_weights(self, objective: Objective, losses: Value) -> Value | None:
        if not isinstance(self.sample_weight, bool | str):
            raise InputError("sample_weight must be True or a name. The weights themselves go into the data.")
        if not self.sample_weight:
            return None
        name = self.sample_weight if isinstance(self.sample_weight, str) else "sample_weight"
        if not losses.shape:
            raise ModelError("Sample weights need an output with rows. Choose another `output`.")
        rows = (objective.program.builder.inputs[self.target].shape or dims.unknown(1))[:1]
        given = objective.input(name, losses.dtype, rows)
        weights = objective.sized(given, idioms.size_of(losses, 0), losses.shape[:1], f"{name!r} is not [rows]")
        message = literal(name) + "[{index}] is {found:g}, but a sample weight must be finite and not negative."
        objective.checks.append(ValueCheck(message, ~((weights >= 0) & (weights < np.inf)), weights))
        return weights.reshape(idioms.size_of(losses, 0), *[1] * (len(losses.shape) - 1))

    def _pair(self, objective: Objective) -> tuple[Value, Value]:
        """The output, widened, and a target of its type and shape."""
        output = objective.scores(self.output)
        scores = idioms.widen(output)
        return scores, objective.target(Target(self.target, str(output.name), "values"), output, scores.dtype)

    def _binary(self, objective: Objective, ignore_index: int | None) -> tuple[Value, Value]:
        """The same as logits, for a target of yes or no."""
        output = objective.scores(self.output, is_binary=True)
        described = Target(self.target, str(output.name), "binary", 2, -1, ignore_index, are_probabilities(output))
        logits = idioms.widen(as_logits(output, None))
        return logits, objective.target(described, output, logits.dtype)

    def _class_axis(self, output: Value, axis: int | None) -> int:
        shape, chosen = output.shape or (), -1 if axis is None else axis
        if not isinstance(chosen, int) or not -len(shape) <= chosen < len(shape):
            raise ModelError(f"The class axis is {axis!r}, but {output.name!r} is {dims.show(shape)}.")
        if (known := shape[chosen]) == 1 or (len(shape) == 1 and not isinstance(known, int)):
            name = re.sub("(?<=[a-z])(?=[A-Z][a-z])", "_", type(self).__name__).lower()
            raise ModelError(
                f"{name} needs a score for each of 2 or more classes, but {output.name!r} is "
                f"{dims.show(shape)}. For one score a row, use binary_cross_entropy."
            )
        return chosen % len(shape)

    def _class_labels(self, objective: Objective, output: Value, axis: int, ignore_index: int | None) -> Value:
        """The target for an output with classes along this axis."""
        classes = known if isinstance(known := (output.shape or ())[axis], int) else None
        described = Target(
            self.target, str(output.name), "classes", classes, axis, ignore_index, are_probabilities(output)
        )
        given = objective.target(described, output, dtypes.INT64)
        labels, count = without_ignored(given, ignore_index)[0], idioms.size_of(output, axis)
        last = "the last class" if classes is None else classes - 1
        self._complain(objective, given, (labels < 0) | (labels >= count), f"labels must be from 0 to {last}.")
        return given

    def _complain(self, objective: Objective, labels: Value, wrong: Value, expected: str) -> None:
        message = f"{type(self).__name__}: {literal(self.target)}[{{index}}] is {{found:g}}, but {expected}"
        objective.checks.append(ValueCheck(message, wrong.reshape(-1), labels.reshape(-1)))


@dataclass(frozen=True, kw_only=True)
class Averaged(Named):
    @abstractmethod
    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        """The losses to average, as [rows, ...], and what each adds to the divisor (None for 1)."""

    def _terms(self, objective: Objective) -> list[Term]:
        losses, shares = self._elements(objective)
        if (weights := self._row_weights(objective, losses)) is not None:
            losses = losses * weights
            shares = idioms.expand(weights, idioms.shape_of(losses)) if shares is None else shares * weights
        g = losses.builder
        count = g.Size(losses).astype(dtypes.DOUBLE) if shares is None else shares.astype(dtypes.DOUBLE).sum()
        mean = losses.astype(dtypes.DOUBLE).sum() / g.Where(count > 0, count, 1)  # a long float32 sum drifts
        return [Term(mean, count, losses.shape if shares is None else None)]


def checked_weights(weights: Sequence[float], classes: dims.Dim, name: str) -> np.ndarray:
    if not isinstance(weights, Sequence | np.ndarray) or isinstance(weights, str):
        raise InputError(f"{name} is {weights!r}, but must be a list with one number for each class.")
    if dims.differ(len(weights), classes):
        raise InputError(f"{name} has {len(weights)} entries, but needs one for each of the {classes} classes.")
    return np.array([arguments.number(f"{name}[{index}]", weight) for index, weight in enumerate(weights)])


def without_ignored(labels: Value, ignore_index: int | None) -> tuple[Value, Value | None]:
    """The labels with 0 for each ignored one, and which ones count."""
    if ignore_index is None:
        return labels, None
    if not isinstance(ignore_index, int | np.integer):
        raise InputError(f"ignore_index is {ignore_index!r}, but must be a whole number or None.")
    counted = ~labels.equal(int(ignore_index))
    return idioms.masked(labels, counted), counted


def weighted(losses: Value, shares: Value | None, counted: Value | None) -> tuple[Value, Value | None]:
    if counted is None:
        return losses, shares
    return idioms.masked(losses, counted), counted.astype(losses) if shares is None else idioms.masked(shares, counted)


def surprise(logits: Value) -> Value:
    """Minus the logarithm of the sigmoid. Relu and Abs would give the wrong slope at 0, where fresh heads start."""
    g, negative = logits.builder, logits < 0
    return g.Where(negative, -logits, 0) + g.Log(g.Exp(g.Where(negative, logits, -logits)) + 1)
