"""SequencePool: reduces each sequence to one row."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, idioms, rule
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN, Port, ValueCheck, check_rank, check_same_shape
from ort_ops.ops.sequence_expand import SEQUENCE_EXPAND_GRAD
from ort_ops.ragged import offsets, operands
from ort_ops.ragged.tensor import with_levels

__all__ = ["sequence_pool"]

OFFSETS, ROWS = Port("Offsets", types=("int64",)), Port("Rows", types=("int64",))
_LINEAR_MODES = ("sum", "mean", "sqrt", "first", "last")


def sequence_pool(
    x: Value, offsets: Value | None = None, *, mode: str = "sum", pad_value: float = 0.0, name: str | None = None
) -> Any:
    """One row for each sequence of `x`, or `pad_value` for an empty one.

    `mode` is "sum", "mean", "sqrt" (the sum over the root of the length), "max", "first" or "last".
    A Ragged needs no `offsets`, and loses its last level.
    """
    rows, bounds, levels = operands.sequences("sequence_pool", x, offsets)
    return with_levels(SEQUENCE_POOL(rows, bounds, mode=mode, pad_value=float(pad_value), name=name)[0], levels[:-1])


def check_sequences(name: str, x: Any, bounds: Any) -> None:
    check_rank(name, x, 1, or_more=True)
    check_rank("Offsets", bounds, 1)
    if bounds.shape == (0,):
        raise InputError("Offsets is empty, but needs at least the entry 0.")


def offset_checks(x: Value, bounds: Value, **_: Any) -> list[ValueCheck]:
    return offsets.value_checks(bounds, idioms.size_of(x, 0))


def shape_with_rows(x: Value, rows: Value) -> list[Shape | None]:
    count = None if rows.known is None else rows.known.item()
    return [None if x.shape is None else (dims.fresh() if count is None else count, *x.shape[1:])]


def row_count(x: Value) -> Value:
    """What a gradient operator takes in place of `x`, which then need not be kept."""
    return idioms.scalar(idioms.size_of(x, 0))


def _check_mode(mode: str, modes: tuple[str, ...]) -> None:
    if mode not in modes:
        raise InputError(f"mode is '{mode}', but must be one of {', '.join(modes)}.")


def _check(x: Any, bounds: Any, mode: str, pad_value: float) -> None:
    _check_mode(mode, (*_LINEAR_MODES, "max"))
    check_sequences("X", x, bounds)


def _check_row_per_sequence(d_out: Any, bounds: Any) -> None:
    check_sequences("dOut", d_out, bounds)
    if d_out.shape and bounds.shape and isinstance(size := bounds.shape[0], int):
        check_same_shape("dOut", d_out, "Out", (size - 1, *d_out.shape[1:]))


def _check_grad(d_out: Any, bounds: Any, rows: Any, mode: str) -> None:
    _check_mode(mode, _LINEAR_MODES)
    check_rank("Rows", rows, 0)
    _check_row_per_sequence(d_out, bounds)


def _check_max_grad(d_out: Any, x: Any, bounds: Any) -> None:
    check_sequences("X", x, bounds)
    _check_row_per_sequence(d_out, bounds)
    if d_out.shape and x.shape:
        check_same_shape("dOut", d_out, "Out", (d_out.shape[0], *x.shape[1:]))


def _reference(x: np.ndarray, bounds: np.ndarray, mode: str, pad_value: float) -> list[np.ndarray]:
    offsets.check_array(bounds, len(x))
    lengths = np.diff(bounds)
    filled = lengths > 0
    out = np.full((len(lengths), *x.shape[1:]), pad_value, np.float64)
    if mode in ("first", "last"):
        out[filled] = x[(bounds[:-1] if mode == "first" else bounds[1:] - 1)[filled]]
    elif filled.any():
        pooled = (np.maximum if mode == "max" else np.add).reduceat(x, bounds[:-1][filled])
        out[filled] = (pooled.T / lengths[filled] ** {"mean": 1, "sqrt": 0.5}.get(mode, 0)).T
    return [out]


def _reference_grad(d_out: np.ndarray, bounds: np.ndarray, rows: np.ndarray, mode: str) -> list[np.ndarray]:
    offsets.check_array(bounds, int(rows))
    lengths = np.diff(bounds)
    if mode in ("first", "last"):
        d_x = np.zeros((int(rows), *d_out.shape[1:]))
        d_x[(bounds[:-1] if mode == "first" else bounds[1:] - 1)[lengths > 0]] = d_out[lengths > 0]
        return [d_x]
    return [np.repeat((d_out.T / np.maximum(lengths, 1) ** {"mean": 1, "sqrt": 0.5}.get(mode, 0)).T, lengths, axis=0)]


def _reference_max_grad(d_out: np.ndarray, x: np.ndarray, bounds: np.ndarray) -> list[np.ndarray]:
    offsets.check_array(bounds, len(x))
    d_x = np.zeros(x.shape)
    for index in np.flatnonzero(np.diff(bounds)):
        rows = slice(bounds[index], bounds[index + 1])
        np.put_along_axis(d_x[rows], x[rows].argmax(0, keepdims=True), d_out[index : index + 1], 0)
    return [d_x]


def as_matrix(x: Value) -> Value:
    return x.builder.Flatten(idioms.widen(x), axis=1)


def with_spare_row(matrix: Value) -> Value:
    """One more row, of zeros, for the indices that empty sequences and bad offsets give."""
    g = matrix.builder
    return g.Concat(matrix, idioms.full(g.vector(1, idioms.size_of(matrix, 1)), 0, matrix), axis=0)


def _from_matrix(matrix: Value, like: Value, valid: Value) -> list[Value]:
    return [like.builder.Where(valid, matrix, np.nan).reshape(idioms.size_of(matrix, 0), idioms.shape_of(like, 1))]


def _scaled(matrix: Value, bounds: Value, mode: str) -> Value:
    if mode not in ("mean", "sqrt"):
        return matrix
    lengths = bounds.builder.Max(bounds[1:] - bounds[:-1], 1).astype(matrix)[:, None]
    return matrix / (lengths if mode == "mean" else bounds.builder.Sqrt(lengths))


def _end_rows(bounds: Value, rows: Value, mode: str) -> Value:
    g = bounds.builder
    return g.Max(g.Min(bounds[:-1] if mode == "first" else bounds[1:] - 1, rows), 0)


def _peak_rows(matrix: Value, bounds: Value) -> Value:
    """For each sequence, a spare one too, and each column: the first row with NaN, or else with the maximum."""
    g, rows = matrix.builder, idioms.size_of(matrix, 0)
    sequence, shape = offsets.sequence_of_each_row(bounds, rows), g.vector(g.Shape(bounds), idioms.size_of(matrix, 1))
    places = g.Expand(sequence[:, None], idioms.shape_of(matrix))
    peaks = g.ScatterElements(idioms.full(shape, -np.inf, matrix), places, matrix, axis=0, reduction="max")
    numbers = idioms.arange(rows)[:, None]
    ranks = g.Where(g.IsNaN(matrix), numbers - rows, g.Where(matrix.equal(peaks[sequence]), numbers, rows))
    best = g.ScatterElements(g.Expand(rows, shape), places, ranks, axis=0, reduction="min")
    return g.Where(best < 0, best + rows, best)


def _decompose(x: Value, bounds: Value, mode: str, pad_value: float) -> list[Value]:
    g, matrix, rows = x.builder, as_matrix(x), idioms.size_of(x, 0)
    if mode == "max":
        pooled = g.GatherElements(with_spare_row(matrix), _peak_rows(matrix, bounds), axis=0)[:-1]
    elif mode in ("first", "last"):
        pooled = with_spare_row(matrix)[_end_rows(bounds, rows, mode)]
    else:
        pooled = _scaled(SEQUENCE_EXPAND_GRAD.decompose(matrix, bounds)[0], bounds, mode)
    padded = g.Where((bounds[1:] > bounds[:-1])[:, None], pooled, pad_value)
    return _from_matrix(padded, x, offsets.are_valid(bounds, rows))


def _spread(d_out: Value, bounds: Value, rows: Value, mode: str, chosen: Value | None) -> list[Value]:
    """Each sequence's row of `d_out`, in the rows `chosen` for it (default: all), and zeros elsewhere."""
    g = d_out.builder
    wrong = ~idioms.shape_of(bounds).equal(idioms.size_of(d_out, 0) + 1)
    bounds = idioms.require(bounds, wrong, "SequencePoolGrad: Offsets needs one entry more than dOut has rows")
    sequence = offsets.sequence_of_each_row(bounds, rows)
    d_x = with_spare_row(_scaled(as_matrix(d_out), bounds, mode))[sequence]
    if chosen is not None:
        d_x = g.Where(chosen[sequence].equal(idioms.arange(rows)[:, None]), d_x, 0)
    return _from_matrix(d_x, d_out, offsets.are_valid(bounds, rows))


def _decompose_grad(d_out: Value, bounds: Value, rows: Value, mode: str) -> list[Value]:
    g, rows = d_out.builder, rows.reshape(1)
    chosen = g.vector(_end_rows(bounds, rows, mode), 0)[:, None] if mode in ("first", "last") else None
    return _spread(d_out, bounds, rows, mode, chosen)


def _decompose_max_grad(d_out: Value, x: Value, bounds: Value) -> list[Value]:
    return _spread(d_out, bounds, idioms.size_of(x, 0), "max", _peak_rows(as_matrix(x), bounds))


SEQUENCE_POOL = define(
    "SequencePool",
    DOMAIN,
    inputs=(Port("X"), OFFSETS),
    outputs=(Port("Out"),),
    attributes={"mode": "sum", "pad_value": 0.0},
    check=_check,
    shapes=lambda x, bounds, **_: SEQUENCE_EXPAND_GRAD.shapes(x, bounds),
    reference=_reference,
    decompose=_decompose,
    value_checks=offset_checks,
    autocast="follows",
)

SEQUENCE_POOL_GRAD = define(
    "SequencePoolGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), OFFSETS, ROWS),
    outputs=(Port("dX"),),
    attributes={"mode": "sum"},
    check=_check_grad,
    shapes=lambda d_out, bounds, rows, mode: shape_with_rows(d_out, rows),
    reference=_reference_grad,
    decompose=_decompose_grad,
)

SEQUENCE_MAX_GRAD = define(
    "SequenceMaxGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), Port("X"), OFFSETS),
    outputs=(Port("dX"),),
    check=_check_max_grad,
    shapes=lambda d_out, x, bounds: [x.shape],
    reference=_reference_max_grad,
    decompose=_decompose_max_grad,
)


@rule("SequencePool", DOMAIN)
def _gradient(node: Node, d_out: Value) -> Gradients:
    x, bounds, mode, name = node.input(0), node.input(1), node.attribute("mode"), f"{node.name}_grad"
    if mode == "max":
        return [SEQUENCE_MAX_GRAD(d_out, x, bounds, name=name)[0], None]
    return [SEQUENCE_POOL_GRAD(d_out, bounds, row_count(x), mode=mode, name=name)[0], None]


@rule("SequencePoolGrad", INTERNAL_DOMAIN)
def _second_gradient(node: Node, dd_x: Value) -> Gradients:
    return [sequence_pool(dd_x, node.input(1), mode=node.attribute("mode"), name=f"{node.name}_grad"), None, None]
