"""The losses whose target has a number for each class."""

from dataclasses import dataclass

from ort_ops import arguments
from ort_ops.ir import Value, idioms
from ort_ops.passes.model.probabilities import are_probabilities, as_logits
from ort_ops.step.losses.base import Averaged
from ort_ops.step.objective import Objective
from ort_ops.target import Target


@dataclass(frozen=True, kw_only=True)
class _OverClasses(Averaged):
    axis: int = -1

    def _operands(self, objective: Objective) -> tuple[Value, Value, int]:
        output = objective.scores(self.output)
        axis = self._class_axis(output, self.axis)
        logits = idioms.widen(as_logits(output, axis))
        described = Target(
            self.target, str(output.name), "distribution", axis=self.axis, probabilities=are_probabilities(output)
        )
        return logits, objective.target(described, output, logits.dtype), axis


@dataclass(frozen=True, kw_only=True)
class SoftCrossEntropy(_OverClasses):
    """Cross-entropy against a probability for each class, as from mixup or several annotators."""

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y, axis = self._operands(objective)
        self._complain(
            objective, y, ~((y >= 0) & (y <= 1.001)), "soft labels must be from 0 to 1. For logits, use distillation."
        )
        return -(y * idioms.masked(x.builder.LogSoftmax(x, axis=axis), y > 0)).sum(axis), None


@dataclass(frozen=True, kw_only=True)
class Distillation(_OverClasses):
    """The KL divergence from a teacher's logits, both divided by `temperature`, times its square (Hinton et al.)."""

    temperature: float = 2.0

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        x, y, axis = self._operands(objective)
        g, temperature = x.builder, arguments.number("temperature", self.temperature, above_zero=True)
        own, taught = (g.LogSoftmax(each / temperature, axis=axis) for each in (x, y))
        shares = g.Exp(taught)
        return (shares * idioms.masked(taught - own, ~(shares <= 0))).sum(axis) * temperature**2, None
