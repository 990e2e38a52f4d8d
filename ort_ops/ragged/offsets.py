"""Offsets: where each sequence of a ragged tensor starts, and what makes them valid."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Value, dtypes, idioms
from ort_ops.ir.operator import ValueCheck, check_rank

LENGTHS_HINT = "Are these lengths? Use ort_ops.offsets(lengths)."
_BAD_START = "Offsets[{index}] is {found:.0f}, but offsets must start at 0. " + LENGTHS_HINT
_DECREASE = "Offsets[{index}] is {found:.0f}, but offsets must never decrease, and the one before is {other:.0f}."
BAD_END = "Offsets[{index}] is {found:.0f}, but the last offset must equal the number of rows, {other:.0f}."


def offsets(lengths: Any) -> np.ndarray:
    """The int64 offsets of sequences with these lengths: [3, 0, 2] gives [0, 3, 3, 5]."""
    try:
        array = np.asarray(lengths)
    except ValueError:
        raise InputError("lengths must be one flat list of integers. Pass the len() of each sequence.") from None
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise InputError(f"lengths must be one flat list of integers, but is {array.dtype}{list(array.shape)}.")
    for index in np.flatnonzero(~np.isfinite(array) | (array < 0) | (array != np.floor(array)))[:1]:
        raise InputError(f"lengths[{index}] is {array[index]}, but a length must be a whole number, 0 or more.")
    return np.concatenate([[0], np.cumsum(array.astype(np.int64))])


def from_lengths(lengths: Value) -> Value:
    """The same inside a graph."""
    check_rank("lengths", lengths, 1)
    if lengths.dtype is not None and not lengths.dtype.is_integer():
        raise InputError(f"lengths has type {dtypes.show(lengths.dtype)}, but needs integers. Cast it.")
    return lengths.builder.CumSum(lengths.builder.vector(0, lengths), 0)


def check_array(bounds: np.ndarray, rows: int | None) -> None:
    """Raise for the first bad entry."""
    if bounds[0] != 0:
        raise InputError(_BAD_START.format(index=0, found=bounds[0]))
    for index in np.flatnonzero(bounds[1:] < bounds[:-1])[:1] + 1:
        raise InputError(_DECREASE.format(index=index, found=bounds[index], other=bounds[index - 1]))
    if rows is not None and bounds[-1] != rows:
        raise InputError(BAD_END.format(index=len(bounds) - 1, found=bounds[-1], other=rows))


def value_checks(bounds: Value, rows: Value | None) -> list[ValueCheck]:
    """The same tests inside a graph."""
    g = bounds.builder
    before = g.vector(bounds[:1], bounds[:-1])
    checks = [
        ValueCheck(_BAD_START, ~bounds[:1].equal(0), bounds),
        ValueCheck(_DECREASE, bounds < before, bounds, before),
    ]
    if rows is not None:
        expected = g.vector(bounds[:-1], rows)
        checks.append(ValueCheck(BAD_END, ~bounds.equal(expected), bounds, expected))
    return checks


def are_valid(bounds: Value, rows: Value | None) -> Value:
    return bounds.builder.vector(*(check.bad for check in value_checks(bounds, rows))).sum().equal(0)


def sequence_of_each_row(bounds: Value, rows: Value) -> Value:
    """For each of `rows` rows, the number of its sequence. Bad offsets give numbers from 0 to S."""
    g = bounds.builder
    ends = g.Max(g.Min(bounds[1:], rows), 0)
    ones = idioms.repeated(1, idioms.shape_of(ends))
    ending_here = g.ScatterElements(idioms.repeated(0, rows + 1), ends, ones, reduction="add")
    return g.CumSum(ending_here, 0)[:-1]
