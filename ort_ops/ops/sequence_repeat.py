"""SequenceRepeat: repeats each whole sequence, as beam search needs."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, dtypes, idioms, rule
from ort_ops.ir.operator import DOMAIN, INTERNAL_DOMAIN, Port, ValueCheck, check_rank
from ort_ops.ops.index_add import INDEX_ADD
from ort_ops.ops.sequence_pool import OFFSETS, ROWS, check_sequences, row_count, shape_with_rows
from ort_ops.ragged import offsets, operands
from ort_ops.ragged.tensor import Ragged, plain

__all__ = ["sequence_repeat"]

_REPEATS = Port("Repeats", types=("int64",))
_TOO_MANY = 2.0**53  # rows and sequences together; float64 counts exactly below it
_NEGATIVE = "Repeats[{index}] is {found:.0f}, but must be 0 or more."
_OVERFLOW = "Repeats[{index}] is {found:.0f}, which makes the output too large to count."


def sequence_repeat(x: Value, offsets: Any = None, repeats: Any = None, *, name: str | None = None) -> Any:
    """Sequence i of `x`, `repeats[i]` times, and the offsets of the result. A scalar counts for every sequence.

    `sequence_repeat(ragged, repeats)` repeats the sequences of the last level, and gives one Ragged.
    """
    if isinstance(x, Ragged) and repeats is None:
        offsets, repeats = None, offsets
    rows, bounds, levels = operands.sequences("sequence_repeat", x, offsets)
    out, out_offsets = SEQUENCE_REPEAT(rows, bounds, plain(repeats), name=name)
    return Ragged(out, operands.repeated(levels, repeats, out_offsets)) if levels else (out, out_offsets)


def _check_repeats(bounds: Any, repeats: Any) -> None:
    if not repeats.shape:
        return
    check_rank("Repeats", repeats, 1, remedy="A scalar works too.")
    if bounds.shape and isinstance(size := bounds.shape[0], int) and dims.differ(size - 1, repeats.shape[0]):
        raise InputError(
            f"Offsets describes {size - 1} sequences, so Repeats needs as many entries, but has {repeats.shape[0]}."
        )


def _check(x: Any, bounds: Any, repeats: Any) -> None:
    check_sequences("X", x, bounds)
    _check_repeats(bounds, repeats)


def _check_grad(d_out: Any, bounds: Any, repeats: Any, rows: Any) -> None:
    check_sequences("dOut", d_out, bounds)
    _check_repeats(bounds, repeats)
    check_rank("Rows", rows, 0)


def _shapes(x: Value, bounds: Value, repeats: Value) -> list[Shape | None]:
    return [None if x.shape is None else (dims.fresh(), *x.shape[1:]), (dims.fresh(),)]


def check_arrays(bounds: np.ndarray, repeats: np.ndarray, rows: int) -> None:
    """Raise for the first bad offset, or else the first bad repeat."""
    offsets.check_array(bounds, rows)
    each = np.broadcast_to(repeats, len(bounds) - 1).astype(np.float64)
    for message, bad in ((_NEGATIVE, each < 0), (_OVERFLOW, np.cumsum(each * (np.diff(bounds) + 1)) >= _TOO_MANY)):
        for index in np.flatnonzero(bad)[:1]:
            raise InputError(message.format(index=index, found=each[index]))


def _reference_sources(bounds: np.ndarray, repeats: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The row that each row of the output copies, and the output's offsets."""
    check_arrays(bounds, repeats, rows)
    lengths = np.repeat(np.diff(bounds), repeats)
    out_bounds = offsets.offsets(lengths)
    return np.arange(out_bounds[-1]) + np.repeat(np.repeat(bounds[:-1], repeats) - out_bounds[:-1], lengths), out_bounds


def _reference(x: np.ndarray, bounds: np.ndarray, repeats: np.ndarray) -> list[np.ndarray]:
    sources, out_bounds = _reference_sources(bounds, repeats, len(x))
    return [x[sources], out_bounds]


def _reference_grad(d_out: np.ndarray, bounds: np.ndarray, repeats: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    sources, _ = _reference_sources(bounds, repeats, int(rows))
    if len(sources) != len(d_out):
        raise InputError(f"dOut has {len(d_out)} rows, but Out has {len(sources)}.")
    return list(INDEX_ADD.reference(d_out, sources, rows))


def _for_each_sequence(bounds: Value, repeats: Value) -> Value:
    count = idioms.shape_of(bounds) - 1
    stated = bounds.builder.vector(idioms.shape_of(repeats), count)[:1]
    wrong = ~stated.equal(count) | (idioms.rank_of(repeats) > 1)
    count = idioms.require(count, wrong, "SequenceRepeat: Repeats must be a scalar, or have an entry per sequence")
    return bounds.builder.Expand(repeats.reshape(bounds.builder.Size(repeats)), count)


def _checks(bounds: Value, repeats: Value, rows: Value) -> list[ValueCheck]:
    each = _for_each_sequence(bounds, repeats)
    sizes = each.astype(dtypes.DOUBLE) * (bounds[1:] - bounds[:-1] + 1).astype(dtypes.DOUBLE)
    return [
        *offsets.value_checks(bounds, rows),
        ValueCheck(_NEGATIVE, each < 0, each),
        ValueCheck(_OVERFLOW, bounds.builder.CumSum(sizes, 0) >= _TOO_MANY, each),
    ]


def _sources(bounds: Value, repeats: Value, rows: Value) -> tuple[Value, Value, Value]:
    """As `_reference_sources`, and whether all is well. If not, the output has the input's rows and offsets."""
    g = bounds.builder
    valid = g.vector(*(check.bad for check in _checks(bounds, repeats, rows))).sum().equal(0)
    copies = g.CumSum(g.vector(0, g.Where(valid, _for_each_sequence(bounds, repeats), 1)), 0)
    original = offsets.sequence_of_each_row(copies, copies[-1:])
    out_bounds = g.CumSum(g.vector(0, (bounds[1:] - bounds[:-1])[original]), 0)
    out_rows = g.Where(valid, out_bounds[-1:], rows)
    shifts = g.vector(bounds[original] - out_bounds[:-1], 0)[offsets.sequence_of_each_row(out_bounds, out_rows)]
    return idioms.arange(out_rows) + g.Where(valid, shifts, 0), out_bounds, valid


def _decompose(x: Value, bounds: Value, repeats: Value) -> list[Value]:
    sources, out_bounds, valid = _sources(bounds, repeats, idioms.size_of(x, 0))
    return [x.builder.Where(valid, idioms.widen(x)[sources], np.nan), out_bounds]


def _decompose_grad(d_out: Value, bounds: Value, repeats: Value, rows: Value) -> list[Value]:
    g, rows, given = d_out.builder, rows.reshape(1), idioms.size_of(d_out, 0)
    sources, _, valid = _sources(bounds, repeats, rows)
    # Rows of dOut that Out lacks go to a spare row.
    targets = g.Slice(g.vector(sources, g.Expand(rows, given)), [0], given)
    total = INDEX_ADD.decompose(d_out, targets, rows + 1)[0][:-1]
    return [g.Where(valid & idioms.scalar(idioms.shape_of(sources).equal(given)), total, np.nan)]


SEQUENCE_REPEAT = define(
    "SequenceRepeat",
    DOMAIN,
    inputs=(Port("X"), OFFSETS, _REPEATS),
    outputs=(Port("Out"), Port("OutOffsets", optional=True, types=("int64",))),
    check=_check,
    shapes=_shapes,
    reference=_reference,
    decompose=_decompose,
    value_checks=lambda x, bounds, repeats: _checks(bounds, repeats, idioms.size_of(x, 0)),
    autocast="follows",
)

SEQUENCE_REPEAT_GRAD = define(
    "SequenceRepeatGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), OFFSETS, _REPEATS, ROWS),
    outputs=(Port("dX"),),
    check=_check_grad,
    shapes=lambda d_out, bounds, repeats, rows: shape_with_rows(d_out, rows),
    reference=_reference_grad,
    decompose=_decompose_grad,
)


@rule("SequenceRepeat", DOMAIN)
def _gradient(node: Node, d_out: Value, *_: None) -> Gradients:
    x, bounds, repeats = (node.input(index) for index in range(3))
    return [SEQUENCE_REPEAT_GRAD(d_out, bounds, repeats, row_count(x), name=f"{node.name}_grad")[0], None, None]


@rule("SequenceRepeatGrad", INTERNAL_DOMAIN)
def _second_gradient(node: Node, dd_x: Value) -> Gradients:
    return [sequence_repeat(dd_x, node.input(1), node.input(2), name=f"{node.name}_grad")[0], None, None, None]
