"""CrossEntropy: the mean loss of logits against labels, which keeps only two numbers a row for its gradient."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Shape, Value, define, dtypes, idioms
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape
from ort_ops.ops.row_softmax import as_matrix

NO_LABEL = int(np.iinfo(np.int64).min)  # the `ignore_index` that ignores nothing

_WIDE, _DOUBLE = ("wide",), ("float64",)
_SCORED = (Port("X"), Port("Labels", types=("int64",)))
_OPTIONS = (Port("ClassWeights", True, _WIDE), Port("RowWeights", True, _WIDE), Port("Smoothing", True, _DOUBLE))
_ATTRIBUTES = {"ignore_index": -100, "classes": 0}


def classes_last(x: Value, axis: int) -> Value:
    return x.transpose(*range(axis), *range(axis + 1, idioms.static_rank(x)), axis)


def _log_sum_shape(x: Any) -> Shape | None:
    return None if x.shape is None else (*x.shape[:-1], 2)


def _check(x: Any, labels: Any, class_weights: Any, row_weights: Any, smoothing: Any, classes: int, **_: int) -> None:
    check_rank("X", x, 1, or_more=True)
    if x.shape is not None:
        width = x.shape[-1]
        if isinstance(width, int) and not 1 <= (count := classes or width) <= width:
            raise InputError(f"There are {count} classes, but there must be from 1 to X's width, {width}.")
        check_same_shape("Labels", labels, "a column", x.shape[:-1])
        check_same_shape("ClassWeights", class_weights, "a row", (classes or width,))
        check_same_shape("RowWeights", row_weights, "a column", x.shape[:-1])
    check_rank("Smoothing", smoothing, 0)


def _check_grad(x: Any, labels: Any, d_mean: Any, count: Any, log_sum: Any, *options: Any, **attributes: int) -> None:
    _check(x, labels, *options, **attributes)
    check_rank("dMean", d_mean, 0)
    check_rank("Count", count, 0)
    check_same_shape("LogSumExp", log_sum, "a column pair", _log_sum_shape(x))


def _reference_targets(
    x: np.ndarray, labels: np.ndarray, class_weights: Any, row_weights: Any, smoothing: Any, **attributes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The real classes' logits, how much each one's surprise counts, the divisor, and which rows are not ignored."""
    x, counted = x[..., : attributes["classes"] or None], (labels != attributes["ignore_index"])[..., None]
    is_label = labels[..., None] == np.arange(x.shape[-1])
    valid = is_label.any(-1, keepdims=True)
    weights = counted * (1.0 if class_weights is None else class_weights)
    weights = weights * (1 if row_weights is None else row_weights[..., None])
    mixture = is_label if smoothing is None else is_label * (1 - smoothing) + smoothing / x.shape[-1]
    return x, np.where(valid | ~counted, mixture * weights, np.nan), (is_label * weights).sum(), counted


def _reference(*inputs: Any, **attributes: Any) -> list[np.ndarray]:
    x, targets, count, counted = _reference_targets(*inputs, **attributes)
    maximum = x.max(-1, keepdims=True)
    rest = np.log(np.exp(x - maximum).sum(-1, keepdims=True))
    total = np.where(targets != 0, targets * (maximum - x + rest), 0).sum()
    return [total / (count if count > 0 else 1), count, np.where(counted, np.concatenate([maximum, rest], -1), 0)]


def _reference_grad(
    padded: np.ndarray, labels: Any, d_mean: Any, count: Any, log_sum: Any, *options: Any, **attributes: int
) -> list[np.ndarray]:
    x, targets, _, counted = _reference_targets(padded, labels, *options, **attributes)
    slope = np.exp(x - log_sum[..., :1] - log_sum[..., 1:]) * targets.sum(-1, keepdims=True) - targets
    d_x = np.zeros(padded.shape)
    d_x[..., : x.shape[-1]] = np.where(counted, slope * d_mean / (count if count > 0 else 1), 0)
    return [d_x]


class _Rows:
    """The inputs as matrices. An ignored row's logits are zeros, so that nothing in them spoils a gradient."""

    def __init__(
        self, x: Value, labels: Value, class_weights: Any, row_weights: Any, smoothing: Any, **attributes: int
    ) -> None:
        g, matrix = x.builder, as_matrix(x)
        column = g.vector(idioms.size_of(matrix, 0), 1)
        labels = labels.reshape(column)
        self.counted = ~labels.equal(attributes["ignore_index"])
        self.x = idioms.masked(matrix[:, : attributes["classes"] or None], self.counted)
        classes = idioms.size_of(self.x, 1)
        self.is_label = labels.equal(idioms.arange(classes)) & self.counted
        # A bad label gives NaN.
        self.fault = g.Where(self.counted & ((labels < 0) | (labels >= classes)), g.operand(np.nan, self.x), 0)
        weights = self.counted.astype(self.x)
        weights = weights if row_weights is None else weights * row_weights.reshape(column)
        weights = weights if class_weights is None else weights * class_weights.reshape(classes)
        self.targets = self.shares = idioms.masked(weights, self.is_label)
        if smoothing is not None:
            spread = smoothing.astype(self.x)
            self.targets = self.shares * (1 - spread) + weights * (spread / classes.astype(self.x))


def divisor(count: Value) -> Value:
    """What the total was divided by to give Mean."""
    return count.builder.Where(count > 0, count, 1)


def _decompose(x: Value, *inputs: Any, **attributes: Any) -> list[Value]:
    g, rows = x.builder, _Rows(x, *inputs, **attributes)
    maximum = rows.x.max(1, keepdims=True)
    rest = g.Log(g.Exp(rows.x - maximum).sum(1, keepdims=True))
    surprise = maximum - rows.x + rest
    surprise = idioms.masked(surprise, rows.is_label) if inputs[-1] is None else surprise
    losses = (surprise * rows.targets).sum(1, keepdims=True) + rows.fault
    count = rows.shares.sum(1).astype(dtypes.DOUBLE).sum()
    log_sum = idioms.masked(g.Concat(maximum, rest, axis=1), rows.counted)
    return [losses.astype(dtypes.DOUBLE).sum() / divisor(count), count, log_sum.reshape(idioms.shape_of(x, 0, -1), 2)]


def _decompose_grad(
    x: Value, labels: Value, d_mean: Value, count: Value, log_sum: Value, *options: Any, **attributes: int
) -> list[Value]:
    g, rows, log_sum = x.builder, _Rows(x, labels, *options, **attributes), as_matrix(log_sum)
    probability = g.Exp(rows.x - log_sum[:, :1] - log_sum[:, 1:])
    slope = probability * (rows.targets.sum(1, keepdims=True) + rows.fault) - rows.targets
    d_x = idioms.masked(slope * (d_mean / divisor(count)).astype(slope), rows.counted)
    if attributes["classes"]:
        padding = g.vector(idioms.size_of(d_x, 0), idioms.size_of(x, -1) - attributes["classes"])
        d_x = g.Concat(d_x, idioms.full(padding, 0, d_x), axis=1)
    return [idioms.reshape_like(d_x, x)]


CROSS_ENTROPY = define(
    "CrossEntropy",
    INTERNAL_DOMAIN,
    inputs=(*_SCORED, *_OPTIONS),
    outputs=(Port("Mean", types=_DOUBLE), Port("Count", types=_DOUBLE), Port("LogSumExp", True, _WIDE)),
    attributes=_ATTRIBUTES,
    check=_check,
    shapes=lambda x, *_, **__: [(), (), _log_sum_shape(x)],
    reference=_reference,
    decompose=_decompose,
    sized_by=(),
    autocast="follows",
)

CROSS_ENTROPY_GRAD = define(
    "CrossEntropyGrad",
    INTERNAL_DOMAIN,
    inputs=(
        *_SCORED,
        Port("dMean", types=_DOUBLE),
        Port("Count", types=_DOUBLE),
        Port("LogSumExp", types=_WIDE),
        *_OPTIONS,
    ),
    outputs=(Port("dX"),),
    attributes=_ATTRIBUTES,
    check=_check_grad,
    reference=_reference_grad,
    decompose=_decompose_grad,
    sized_by=(),
)
