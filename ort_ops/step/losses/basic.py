"""The losses for numbers and for classes."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

from ort_ops import arguments
from ort_ops.ir import Value, dims, dtypes, idioms
from ort_ops.ops import modified_huber_loss, smooth_l1_loss
from ort_ops.ops.cross_entropy import CROSS_ENTROPY, NO_LABEL, classes_last
from ort_ops.passes.model.probabilities import as_logits
from ort_ops.step.losses.base import Averaged, Named, checked_weights, surprise, weighted, without_ignored
from ort_ops.step.objective import Objective, Term


@dataclass(frozen=True, kw_only=True)
class MSE(Averaged):
    """The mean of the squared differences."""

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y = self._pair(objective)
        difference = x - y
        return difference * difference, None


@dataclass(frozen=True, kw_only=True)
class L1(Averaged):
    """The mean of the absolute differences."""

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y = self._pair(objective)
        return abs(x - y), None


@dataclass(frozen=True, kw_only=True)
class SmoothL1(Averaged):
    """SmoothL1Loss, summed over each row and averaged over the rows. PyTorch's `beta` is 1 / sigma²."""

    sigma: float = 1.0

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y = self._pair(objective)
        if x.rank == 1:
            x, y = x[:, None], y[:, None]
        return smooth_l1_loss(x, y, sigma=self.sigma, name="loss"), None


@dataclass(frozen=True, kw_only=True)
class ModifiedHuber(Averaged):
    """ModifiedHuberLoss, for labels 0 and 1. `class_weights` holds the weights of those two."""

    class_weights: Sequence[float] | None = None
    ignore_index: int | None = None

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y = self._binary(objective, self.ignore_index)
        y, counted = without_ignored(y, self.ignore_index)
        losses, shares = modified_huber_loss(x, y, name="loss"), None
        if self.class_weights is not None:
            negative, positive = checked_weights(self.class_weights, 2, "class_weights")
            shares = (1 - y) * float(negative) + y * float(positive)
            losses = losses * shares
        return weighted(losses, shares, counted)


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy(Averaged):
    """On logits, for targets from 0 to 1. `pos_weight` is one number, or one for each entry of the last axis."""

    pos_weight: float | Sequence[float] | None = None
    ignore_index: int | None = None
    label_smoothing: float = 0.0

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, given = self._binary(objective, self.ignore_index)
        smoothing = arguments.number("label_smoothing", self.label_smoothing, most=1)
        y, counted = without_ignored(given, self.ignore_index)
        self._complain(objective, given, ~((y >= 0) & (y <= 1)), "targets must be from 0 to 1.")
        if smoothing:
            y = y * (1 - smoothing) + smoothing / 2
        positive = surprise(x)
        if isinstance(self.pos_weight, Real):
            positive = positive * (y * (arguments.number("pos_weight", self.pos_weight) - 1) + 1)
        elif self.pos_weight is not None:
            weights = checked_weights(self.pos_weight, (x.shape or (1,))[-1], "pos_weight")  # type: ignore[arg-type]
            positive = positive * (y * (weights - 1) + 1)
        return weighted((1 - y) * x + positive, None, counted)


def _may_have_classes_first(shape: dims.Shape) -> bool:
    """Whether labels could fit both readings, and nothing favours the last axis: a class count is rarely left open."""
    fixed = {size for size in shape[1:] if isinstance(size, int)}
    if len(shape) < 3 or len(fixed) > 1:
        return False
    return isinstance(shape[1], int) or (len(shape) > 3 and not isinstance(shape[-1], int))


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(Named):
    """On logits, for int64 labels in the output's shape without its class `axis`: by default, the last."""

    class_weights: Sequence[float] | None = None
    ignore_index: int | None = -100
    label_smoothing: float = 0.0
    axis: int | None = None

    def _terms(self, objective: Objective) -> list[Term]:
        output = objective.scores(self.output)
        g, wide, shape = output.builder, dtypes.wide(output.dtype), output.shape or ()
        smoothing = arguments.number("label_smoothing", self.label_smoothing, most=1)
        axis = self._class_axis(output, self.axis)
        if self.axis is None and _may_have_classes_first(shape):
            warnings.warn(
                f"{output.name!r} is {dims.show(shape)}, so its classes may be on axis 1 or on the last. The loss "
                "takes the last. Say which with CrossEntropy(axis=1) or axis=-1 (--axis).",
                stacklevel=2,
            )
        given = self._class_labels(objective, output, -1 if self.axis is None else self.axis, self.ignore_index)
        class_weights = None
        if self.class_weights is not None:
            class_weights = g.constant(checked_weights(self.class_weights, shape[axis], "class_weights"), wide)
        if (row_weights := self._row_weights(objective, given.astype(wide))) is not None:
            row_weights = idioms.expand(row_weights, idioms.shape_of(given))
        options = class_weights, row_weights, g.constant(smoothing, dtypes.DOUBLE) if smoothing else None
        ignored = NO_LABEL if self.ignore_index is None else int(self.ignore_index)
        logits = classes_last(as_logits(output, axis), axis)
        mean, total, _ = CROSS_ENTROPY(logits, given, *options, ignore_index=ignored, name="loss")
        return [Term(mean, total)]
