"""A loss that the user writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ort_ops.errors import ModelError
from ort_ops.ir import Value, dims, dtypes, idioms, origin
from ort_ops.step.losses.base import Loss, without_ignored
from ort_ops.step.objective import Objective, Term
from ort_ops.target import Target

_LABEL_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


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
        labels, counted = without_ignored(node.input(1), node.attribute("ignore_index"))
        shares = idioms.ones_like(labels) if node.optional(2) is None else node.input(2)[labels]
        return (shares if counted is None else idioms.masked(shares, counted)).astype(dtypes.DOUBLE).sum(), None
    if result.rank == 0:  # already reduced, presumably over the rows
        for value in (*outputs, *g.inputs.values()):
            if value.shape and value not in g.initializers:
                return idioms.scalar(idioms.size_of(value, 0)), value.shape[:1]
    return g.Size(result), result.shape
