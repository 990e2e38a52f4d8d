"""Connectionist temporal classification, for labels that are not aligned with the frames."""

from dataclasses import dataclass

from ort_ops import arguments
from ort_ops.errors import ModelError
from ort_ops.ir import Value, ValueCheck, dims, dtypes, idioms
from ort_ops.ops import ctc
from ort_ops.passes.model.probabilities import as_logits
from ort_ops.step.losses.base import Averaged
from ort_ops.step.objective import Objective
from ort_ops.step.status import literal
from ort_ops.target import PADDING, Target


@dataclass(frozen=True, kw_only=True)
class CTC(Averaged):
    """On scores [batch, time, classes]. Each row's loss is divided by its number of labels, as in PyTorch.

    `lengths` names an input with each row's number of frames. With `zero_infinity`, a row that has too few frames for
    its labels counts as 0, rather than as an error. `axis` is that of time.
    """

    blank: int = 0
    lengths: str | None = None
    zero_infinity: bool = False
    axis: int = 1

    def _elements(self, objective: Objective) -> tuple[Value, Value | None]:
        output = objective.scores(self.output)
        if output.shape is None or output.rank != 3 or self.axis not in (0, 1):
            raise ModelError(
                f"ctc needs scores [batch, time, classes], or with axis=0 [time, batch, classes], but {output.name!r} "
                f"is {dims.show(output.shape)}, and axis is {self.axis!r}."
            )
        x = as_logits(output, 2).transpose(1 - self.axis, self.axis, 2)
        g, blank, classes = x.builder, self._blank(output.shape[2]), idioms.size_of(x, 2)
        rows = (objective.public_shape(output) or ())[1 - self.axis]
        labels = objective.input(self.target, dtypes.INT64, (rows, dims.fresh("input")))
        described = Target(
            self.target, str(output.name), "sequence", None, self.axis, PADDING, False, blank, self.lengths
        )
        objective.record(described, output)
        shape = (output.shape[1 - self.axis], (labels.shape or ())[1])
        expected = g.vector(idioms.size_of(x, 0), idioms.size_of(labels, 1))
        labels = objective.sized(labels, expected, shape, f"{self.target!r} does not fit {output.name!r}")
        is_label, was_label = ~labels.equal(PADDING), ~idioms.pad(labels, [1], [-1], [1]).equal(PADDING)
        is_wrong = is_label & ((labels < 0) | (labels >= classes) | labels.equal(blank) | ~was_label)
        rule = f"labels must be classes other than the blank, {blank}, followed only by the padding, {PADDING}."
        self._complain(objective, labels, is_wrong, rule)
        count, frames = is_label.astype(dtypes.INT64).sum(1), self._frames(objective, x, rows)
        repeats = is_label[:, 1:] & labels[:, 1:].equal(labels[:, :-1])
        needed = count + idioms.pad(repeats.astype(dtypes.INT64), [1], [0], [1]).sum(1)
        if not self.zero_infinity:
            message = (
                f"CTC: row {{index}} of {literal(self.target)} needs {{found:.0f}} frames, but has {{other:.0f}}. "
                "Make the input longer, or pass zero_infinity=True to leave such rows out."
            )
            objective.checks.append(ValueCheck(message, needed > frames, needed, frames))
        losses = ctc.CTC(x, labels, frames, blank=blank, name="loss")[0]
        return idioms.masked(losses, needed <= frames) / g.Max(count, 1).astype(losses), None

    def _blank(self, classes: dims.Dim) -> int:
        """TensorFlow has it last."""
        from_the_end = isinstance(classes, int) and isinstance(self.blank, int) and self.blank < 0
        return arguments.whole("blank", self.blank + classes if from_the_end else self.blank)  # type: ignore[operator]

    def _frames(self, objective: Objective, x: Value, rows: dims.Dim) -> Value:
        most = idioms.expand(idioms.size_of(x, 1), idioms.size_of(x, 0))
        if self.lengths is None:
            return most
        given = objective.input(self.lengths, dtypes.INT64, (rows,))
        given = objective.sized(given, idioms.size_of(x, 0), most.shape, f"{self.lengths!r} is not [rows]")
        message = f"CTC: {literal(self.lengths)}[{{index}}] is {{found:.0f}}, but the scores have {{other:.0f}} frames."
        objective.checks.append(ValueCheck(message, (given < 0) | (given > most), given, most))
        return given
