"""The losses for masks. Without `axis` each score is a yes or no; with it, the target holds class numbers."""

from abc import abstractmethod
from dataclasses import dataclass

from ort_ops import arguments
from ort_ops.errors import ModelError
from ort_ops.ir import Value, dims, idioms
from ort_ops.ops.cross_entropy import classes_last
from ort_ops.passes.model.probabilities import as_logits
from ort_ops.step.losses.base import Averaged, surprise, weighted, without_ignored
from ort_ops.step.objective import Objective


@dataclass(frozen=True, kw_only=True)
class _OfMasks(Averaged):
    axis: int | None = None
    ignore_index: int | None = -100

    def _operands(self, objective: Objective) -> tuple[Value, Value, Value | None]:
        """Logits, the truth in their shape, and which places count. Classes, if any, are on the logits' last axis."""
        if self.axis is None:
            x, given = self._binary(objective, self.ignore_index)
            y, counted = without_ignored(given, self.ignore_index)
            self._complain(
                objective, given, ~((y >= 0) & (y <= 1)), "masks must be from 0 to 1. For classes, give `axis`."
            )
            return x, y, counted
        output = objective.scores(self.output)
        axis = self._class_axis(output, self.axis)
        labels, counted = without_ignored(
            self._class_labels(objective, output, self.axis, self.ignore_index), self.ignore_index
        )
        x = idioms.widen(classes_last(as_logits(output, axis), axis))
        return x, labels[..., None].equal(idioms.arange(idioms.size_of(x, -1))).astype(x), counted


@dataclass(frozen=True, kw_only=True)
class Focal(_OfMasks):
    """Cross-entropy times (1 - p)^gamma, where p is the truth's probability. `alpha` weighs yes, and 1 - alpha no."""

    gamma: float = 2.0
    alpha: float | None = None

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        (x, y, counted), gamma = self._operands(objective), arguments.number("gamma", self.gamma)
        g = x.builder
        if self.axis is None:
            losses, missed = (1 - y) * x + surprise(x), y * g.Sigmoid(-x) + (1 - y) * g.Sigmoid(x)
        else:
            losses = -idioms.masked(g.LogSoftmax(x, axis=-1), y > 0).sum(-1)
            missed = 1 - g.Exp(-losses)
        losses = losses * g.Max(missed, 1e-12) ** gamma  # below a gamma of 1, the slope at 0 is infinite
        if self.alpha is not None:
            if self.axis is not None:
                raise ModelError("Focal's alpha weighs yes against no, so it cannot go with `axis`. Leave it out.")
            alpha = arguments.number("alpha", self.alpha, most=1)
            losses = losses * (y * alpha + (1 - y) * (1 - alpha))
        return weighted(losses, None, counted)


@dataclass(frozen=True, kw_only=True)
class _Overlap(_OfMasks):
    """It is taken for each row and class by itself, so a batch's loss does not depend on how it is cut up."""

    smoothing: float = 1.0

    @abstractmethod
    def _sizes(self, shared: Value, both: Value) -> tuple[Value, Value]:
        """The overlap's numerator and denominator, from the intersection and the sum of the two areas."""

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y, counted = self._operands(objective)
        g, places = x.builder, range(1, idioms.static_rank(x) - (self.axis is not None))
        if not places:
            raise ModelError(
                f"{type(self).__name__} needs a mask for each row, but the scores are {dims.show(x.shape)}."
            )
        p = g.Sigmoid(x) if self.axis is None else g.Softmax(x, axis=-1)
        if counted is not None:
            p, y = (idioms.masked(each, counted if self.axis is None else counted[..., None]) for each in (p, y))
        above, below = self._sizes((p * y).sum(places), (p + y).sum(places))
        smoothing = arguments.number("smoothing", self.smoothing, above_zero=True)
        return 1 - (above + smoothing) / (below + smoothing), None


@dataclass(frozen=True, kw_only=True)
class Dice(_Overlap):
    """1 - (2 |P & T| + smoothing) / (|P| + |T| + smoothing)."""

    def _sizes(self, shared: Value, both: Value) -> tuple[Value, Value]:
        return shared * 2, both


@dataclass(frozen=True, kw_only=True)
class IoU(_Overlap):
    """1 - (|P & T| + smoothing) / (|P or T| + smoothing), also called the Jaccard loss."""

    def _sizes(self, shared: Value, both: Value) -> tuple[Value, Value]:
        return shared, both - shared
