"""The losses. Each adds its nodes to a graph, in at least float32, and gives a mean."""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from ort_ops import arguments
from ort_ops.errors import InputError, ModelError, nearest
from ort_ops.ir import Value, ValueCheck, dims, dtypes, idioms, origin
from ort_ops.ops import modified_huber_loss, smooth_l1_loss
from ort_ops.ops.cross_entropy import CROSS_ENTROPY, NO_LABEL, classes_last
from ort_ops.step.objective import Objective, Term
from ort_ops.step.status import literal
from ort_ops.target import Target

_LABEL_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


class Loss(ABC):
    """Base of the losses. They add up, each with a factor: `CrossEntropy() + 0.5 * MSE(...)`."""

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

    def _terms(self, objective: Objective) -> list[Term]:
        parts = ((factor, term) for factor, loss in self.parts for term in loss._terms(objective))
        return [replace(term, mean=term.mean * factor) for factor, term in parts]


@dataclass(frozen=True, kw_only=True)
class _Named(Loss):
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

    def _pair(self, objective: Objective, *, logits: bool = False, **details: Any) -> tuple[Value, Value]:
        """The output, widened, and a target of its type and shape."""
        output = objective.scores(self.output, logits=logits)
        scores = idioms.widen(output)
        described = Target(self.target, str(output.name), **{"kind": "values", **details})
        return scores, objective.target(described, output, scores.dtype)

    def _complain(self, objective: Objective, labels: Value, wrong: Value, expected: str) -> None:
        message = f"{type(self).__name__}: {literal(self.target)}[{{index}}] is {{found:g}}, but {expected}"
        objective.checks.append(ValueCheck(message, wrong.reshape(-1), labels.reshape(-1)))


@dataclass(frozen=True, kw_only=True)
class _Averaged(_Named):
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


@dataclass(frozen=True, kw_only=True)
class MSE(_Averaged):
    """The mean of the squared differences."""

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y = self._pair(objective)
        difference = x - y
        return difference * difference, None


@dataclass(frozen=True, kw_only=True)
class L1(_Averaged):
    """The mean of the absolute differences."""

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y = self._pair(objective)
        return abs(x - y), None


@dataclass(frozen=True, kw_only=True)
class SmoothL1(_Averaged):
    """SmoothL1Loss, summed over each row and averaged over the rows. PyTorch's `beta` is 1 / sigma²."""

    sigma: float = 1.0

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y = self._pair(objective)
        if x.rank == 1:
            x, y = x[:, None], y[:, None]
        return smooth_l1_loss(x, y, sigma=self.sigma, name="loss"), None


def _class_weights(weights: Sequence[float], classes: dims.Dim, name: str) -> np.ndarray:
    if not isinstance(weights, Sequence | np.ndarray) or isinstance(weights, str):
        raise InputError(f"{name} is {weights!r}, but must be a list with one number for each class.")
    if dims.differ(len(weights), classes):
        raise InputError(f"{name} has {len(weights)} entries, but needs one for each of the {classes} classes.")
    return np.array([arguments.number(f"{name}[{index}]", weight) for index, weight in enumerate(weights)])


def _without_ignored(labels: Value, ignore_index: int | None) -> tuple[Value, Value | None]:
    """The labels with 0 for each ignored one, and which ones count."""
    if ignore_index is None:
        return labels, None
    if not isinstance(ignore_index, int | np.integer):
        raise InputError(f"ignore_index is {ignore_index!r}, but must be a whole number or None.")
    counted = ~labels.equal(int(ignore_index))
    return idioms.masked(labels, counted), counted


def _weighted(losses: Value, shares: Value | None, counted: Value | None) -> tuple[Value, Value | None]:
    if counted is None:
        return losses, shares
    return idioms.masked(losses, counted), counted.astype(losses) if shares is None else idioms.masked(shares, counted)


@dataclass(frozen=True, kw_only=True)
class ModifiedHuber(_Averaged):
    """ModifiedHuberLoss, for labels 0 and 1. `class_weights` holds the weights of those two."""

    class_weights: Sequence[float] | None = None
    ignore_index: int | None = None

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y = self._pair(objective, logits=True, kind="binary", classes=2, ignore_index=self.ignore_index)
        y, counted = _without_ignored(y, self.ignore_index)
        losses, shares = modified_huber_loss(x, y, name="loss"), None
        if self.class_weights is not None:
            negative, positive = _class_weights(self.class_weights, 2, "class_weights")
            shares = (1 - y) * float(negative) + y * float(positive)
            losses = losses * shares
        return _weighted(losses, shares, counted)


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy(_Averaged):
    """On logits, for targets from 0 to 1. `pos_weight` is one number, or one for each entry of the last axis."""

    pos_weight: float | Sequence[float] | None = None
    ignore_index: int | None = None
    label_smoothing: float = 0.0

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, given = self._pair(objective, logits=True, kind="binary", classes=2, ignore_index=self.ignore_index)
        g, smoothing = x.builder, arguments.number("label_smoothing", self.label_smoothing, most=1)
        y, counted = _without_ignored(given, self.ignore_index)
        self._complain(objective, given, ~((y >= 0) & (y <= 1)), "targets must be from 0 to 1.")
        if smoothing:
            y = y * (1 - smoothing) + smoothing / 2
        # Relu and Abs would give the wrong slope at exactly 0, where fresh heads start.
        negative = x < 0
        surprise = g.Where(negative, -x, 0) + g.Log(g.Exp(g.Where(negative, x, -x)) + 1)
        if isinstance(self.pos_weight, Real):
            surprise = surprise * (y * (arguments.number("pos_weight", self.pos_weight) - 1) + 1)
        elif self.pos_weight is not None:
            weights = _class_weights(self.pos_weight, (x.shape or (1,))[-1], "pos_weight")  # type: ignore[arg-type]
            surprise = surprise * (y * (weights - 1) + 1)
        return _weighted((1 - y) * x + surprise, None, counted)


def _may_have_classes_first(shape: dims.Shape) -> bool:
    """Whether labels could fit both readings, and nothing favours the last axis: a class count is rarely left open."""
    fixed = {size for size in shape[1:] if isinstance(size, int)}
    if len(shape) < 3 or len(fixed) > 1:
        return False
    return isinstance(shape[1], int) or (len(shape) > 3 and not isinstance(shape[-1], int))


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(_Named):
    """On logits, for int64 labels in the output's shape without its class `axis`: by default, the last."""

    class_weights: Sequence[float] | None = None
    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    axis: int | None = None

    def _terms(self, objective: Objective) -> list[Term]:
        output = objective.scores(self.output, logits=True)
        g, wide, shape = output.builder, dtypes.wide(output.dtype), output.shape or ()
        smoothing = arguments.number("label_smoothing", self.label_smoothing, most=1)
        chosen = -1 if self.axis is None else self.axis
        if not isinstance(chosen, int) or not -len(shape) <= chosen < len(shape):
            raise ModelError(f"The class axis is {self.axis!r}, but {output.name!r} is {dims.show(shape)}.")
        if self.axis is None and _may_have_classes_first(shape):
            warnings.warn(
                f"{output.name!r} is {dims.show(shape)}, so its classes may be on axis 1 or on the last. The loss "
                "takes the last. Say which with CrossEntropy(axis=1) or axis=-1 (--axis).",
                stacklevel=2,
            )
        axis = chosen % len(shape)
        if (known := shape[axis]) == 1 or (len(shape) == 1 and not isinstance(known, int)):
            raise ModelError(
                f"cross_entropy needs a score for each of 2 or more classes, but {output.name!r} is "
                f"{dims.show(shape)}. For one score a row, use binary_cross_entropy."
            )
        classes = known if isinstance(known, int) else None
        described = Target(self.target, str(output.name), "classes", classes, chosen, self.ignore_index)
        given = objective.target(described, output, dtypes.INT64)
        labels, count = _without_ignored(given, self.ignore_index)[0], idioms.size_of(output, axis)
        last = "the last class" if classes is None else classes - 1
        self._complain(objective, given, (labels < 0) | (labels >= count), f"labels must be from 0 to {last}.")

        class_weights = None
        if self.class_weights is not None:
            class_weights = g.constant(_class_weights(self.class_weights, known, "class_weights"), wide)
        if (row_weights := self._row_weights(objective, given.astype(wide))) is not None:
            row_weights = idioms.expand(row_weights, idioms.shape_of(given))
        options = class_weights, row_weights, g.constant(smoothing, dtypes.DOUBLE) if smoothing else None
        ignored = NO_LABEL if self.ignore_index is None else int(self.ignore_index)
        mean, total, _ = CROSS_ENTROPY(classes_last(output, axis), given, *options, ignore_index=ignored, name="loss")
        return [Term(mean, total)]


@dataclass(frozen=True)
class Custom(Loss):
    """The mean of `function(*outputs, target)`, which works on graph values and is called while graphs are built.

    The target has the first output's type and shape unless `target_dtype` or `target_shape` says otherwise.
    With `target=None` there is none.
    """

    function: Callable[..., Value]
    _: KW_ONLY
    output: str | Sequence[str] | None = None
    target: str | None = "target"
    target_dtype: Any = None
    target_shape: Sequence[int | str | None] | None = None

    def _terms(self, objective: Objective) -> list[Term]:
        names = [self.output] if self.output is None or isinstance(self.output, str) else self.output
        outputs = [objective.output(name) for name in names]
        operands = [idioms.widen(output) for output in outputs]
        if self.target is not None:
            described = Target(self.target, str(outputs[0].name), "values")
            dtype = operands[0].dtype if self.target_dtype is None else dtypes.parse(self.target_dtype)
            if self.target_shape is None:
                operands.append(objective.target(described, outputs[0], dtype))
            else:
                operands.append(objective.input(self.target, dtype, tuple(map(dims.of_input, self.target_shape))))
                objective.record(described, outputs[0])
        result = self.function(*operands)
        if not isinstance(result, Value) or result.builder is not outputs[0].builder:
            raise ModelError(f"The loss function returned {result!r}, but must return a value made from its arguments.")
        if result.dtype not in dtypes.FLOATS:
            raise ModelError(f"The loss is {dtypes.show(result.dtype)}, but must be a float. Choose another `output`.")
        g = result.builder
        count, counted_shape = _count_of(result, outputs)
        size = g.Max(g.Size(result), 1).astype(dtypes.DOUBLE)
        mean = idioms.masked(result.astype(dtypes.DOUBLE).sum() / size, count > 0)
        return [Term(mean, count.astype(dtypes.DOUBLE), counted_shape)]


def _count_of(result: Value, outputs: Sequence[Value]) -> tuple[Value, dims.Shape | None]:
    """How many things a custom loss is the mean of, and the shape whose size that is."""
    g, node = result.builder, origin(result).producer
    if node is not None and node.op_type in _LABEL_LOSSES and node.attribute("reduction") == "mean":
        labels, counted = _without_ignored(node.input(1), node.attribute("ignore_index"))
        shares = idioms.ones_like(labels) if node.optional(2) is None else node.input(2)[labels]
        return (shares if counted is None else idioms.masked(shares, counted)).astype(dtypes.DOUBLE).sum(), None
    if result.rank == 0:  # already reduced, presumably over the rows
        for value in (*outputs, *g.inputs.values()):
            if value.shape and value not in g.initializers:
                return idioms.scalar(idioms.size_of(value, 0)), value.shape[:1]
    return g.Size(result), result.shape


NAMED: dict[str, type[_Named]] = {
    "smooth_l1": SmoothL1,
    "modified_huber": ModifiedHuber,
    "mse": MSE,
    "l1": L1,
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
}


def resolve(loss: Any) -> Loss:
    """What the option `loss` stands for."""
    if loss is None:
        return Custom(lambda output: output, target=None)
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str):
        if loss not in NAMED:
            raise InputError(f"There is no loss {loss!r}. {nearest(loss, NAMED)}")
        return NAMED[loss]()
    if isinstance(loss, type):
        raise InputError(f"`loss` is the class {loss.__name__}, but needs an instance: add ().")
    if callable(loss):
        return Custom(loss)
    raise InputError(f"`loss` is {loss!r}, but must be a name, an object from ort_ops.losses, a function or None.")
