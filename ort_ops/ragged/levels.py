"""Checks, cuts and joins the offsets of all levels at once. The outermost level comes first."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Value, ValueCheck, idioms
from ort_ops.ragged import offsets

_BAD_OUTER_END = (
    "Offsets[{index}] is {found:.0f}, but the last offset must equal the number of sequences in the next level, "
    "{other:.0f}."
)


def as_vector(given: Any) -> np.ndarray:
    """One level's offsets as int64."""
    try:
        array = np.asarray(given)
    except ValueError:
        raise InputError("Offsets must be one flat list of integers for each level.") from None
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise InputError(f"Offsets must be one flat list of integers, but are {array.dtype}{list(array.shape)}.")
    if not len(array):
        raise InputError("Offsets is empty, but needs at least the entry 0.")
    if array.dtype.kind == "f":
        for index in np.flatnonzero(~np.isfinite(array) | (array != np.floor(array)))[:1]:
            raise InputError(f"Offsets[{index}] is {array[index]}, but must be a whole number.")
    return array.astype(np.int64, copy=False)


def checked(levels: Sequence[Any], rows: int | None, labels: Sequence[str]) -> tuple[np.ndarray, ...]:
    """The levels as int64 vectors, if they describe so many rows. A complaint starts with its level's label."""
    vectors: list[np.ndarray] = []
    for given, label in zip(reversed(levels), reversed(labels), strict=True):
        try:
            vectors.append(_checked_level(as_vector(given), rows, _BAD_OUTER_END if vectors else offsets.BAD_END))
        except InputError as error:
            raise InputError(f"{label}: {error}") from None
        rows = len(vectors[-1]) - 1
    return tuple(reversed(vectors))


def _checked_level(bounds: np.ndarray, end: int | None, bad_end: str) -> np.ndarray:
    try:
        offsets.check_array(bounds, None)
        if end is not None and bounds[-1] != end:
            raise InputError(bad_end.format(index=len(bounds) - 1, found=bounds[-1], other=end))
    except InputError as error:
        if bounds[0] == 0 and bounds.min() == 0 and bounds.sum() == end:  # lengths that start with an empty sequence
            raise InputError(f"{error} {offsets.LENGTHS_HINT}") from None
        raise
    return bounds


def value_checks(levels: Sequence[Value], values: Value) -> list[list[ValueCheck]]:
    """The same tests inside a graph, for each level."""
    outer = [offsets.value_checks(bounds, idioms.size_of(inner, 0) - 1) for bounds, inner in pairwise(levels)]
    for checks in outer:
        checks[-1] = replace(checks[-1], message=_BAD_OUTER_END)
    return [*outer, offsets.value_checks(levels[-1], idioms.size_of(values, 0))]


def from_counts(counts: np.ndarray) -> np.ndarray:
    """Offsets from lengths that are known to be good."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def select(levels: Sequence[np.ndarray], chosen: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The levels of these outermost sequences alone, and the numbers of their rows."""
    kept = []
    for bounds in levels:
        starts = bounds[chosen]
        counts = bounds[chosen + 1] - starts
        kept.append(from_counts(counts))
        chosen = np.repeat(starts - kept[-1][:-1], counts) + np.arange(kept[-1][-1])
    return kept, chosen


def joined(parts: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """The levels of several ragged tensors, one after the other."""
    return [from_counts(np.concatenate([np.diff(bounds) for bounds in level])) for level in zip(*parts, strict=True)]


def outermost(levels: Sequence[np.ndarray], row: int) -> int:
    """The outermost sequence that holds a row."""
    for bounds in reversed(levels):
        row = int(np.searchsorted(bounds, row, side="right")) - 1
    return row
