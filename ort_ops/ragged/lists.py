"""Converts between nested Python lists and rows with offsets."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from ort_ops import limits
from ort_ops.errors import InputError
from ort_ops.ragged import levels


def _is_sequence(entry: Any) -> bool:
    return isinstance(entry, list | tuple | range) or getattr(entry, "ndim", 0) > 0 or hasattr(entry, "to_lists")


def _holds_rows(entry: Any) -> bool:
    """An array of numbers is a sequence of rows. One of objects, as pandas has them, is just a list."""
    return getattr(entry, "ndim", 0) > 0 and entry.dtype != object


def _place(found: Sequence[np.ndarray], index: int) -> str:
    """Where an entry of the flattened lists came from, as in [2][0]."""
    steps = []
    for bounds in reversed(found):
        parent = levels.outermost([bounds], index)
        steps.append(index - bounds[parent])
        index = parent
    return "".join(f"[{step}]" for step in (index, *reversed(steps)))


def flatten(nested: Any, depth: int | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """The rows and offsets of `depth` levels. By default each list is a level, and an array is the last."""
    if not _is_sequence(nested):
        raise InputError(f"The sequences must be in a list, but this is a {type(nested).__name__}.")
    entries, found = list(nested), list[np.ndarray]()
    while True:
        limits.check_nesting(
            next((entry for entry in entries if isinstance(entry, list | tuple) and entry), ()), "The data"
        )
        for index, entry in enumerate(entries):
            if not _is_sequence(entry):
                remedy = "Use [] for an empty one." if entry is None else "Nest all sequences equally deep."
                remedy = "Split text into numbered tokens." if isinstance(entry, str | bytes) else remedy
                raise InputError(f"The entry {_place(found, index)} is {entry!r}, but must be a sequence. {remedy}")
        found.append(levels.from_counts(np.fromiter(map(len, entries), np.int64, len(entries))))
        are_arrays = any(map(_holds_rows, entries))
        if are_arrays and depth in (None, len(found)):
            return _joined(entries, found), found
        entries = list(chain.from_iterable(entries))
        if depth == len(found) or (depth is None and not (entries and _is_sequence(entries[0]))):
            return _stacked(entries, found), found


def _joined(sequences: list[Any], found: Sequence[np.ndarray]) -> np.ndarray:
    # An empty list has neither the type nor the row shape of the others.
    filled = [each for each in sequences if len(each)] or [each for each in sequences if _holds_rows(each)][:1]
    try:
        rows = np.concatenate([np.asarray(each) for each in filled])
    except ValueError:
        rows = None
    return _stacked(list(chain.from_iterable(filled)), found) if rows is None or rows.dtype == object else rows


def _stacked(rows: list[Any], found: Sequence[np.ndarray]) -> np.ndarray:
    try:
        array = np.asarray(rows)
    except ValueError:
        sizes = [len(row) if _is_sequence(row) else None for row in rows]
        index = next((index for index, size in enumerate(sizes) if size != sizes[0]), None)
        which = "Some rows differ" if index is None else f"The row {_place(found, index)} differs"
        raise InputError(f"{which} in shape from the first. Make all rows alike, or use one more level.") from None
    if array.dtype == object:
        for index in [index for index, entry in enumerate(array.flat) if entry is None][:1]:
            place = _place(found, index // (array.size // len(array)))
            raise InputError(f"The row {place} holds None. Fill it in, or leave it out.")
    return array


def nest(values: np.ndarray, found: Sequence[np.ndarray]) -> list[Any]:
    entries = values.tolist()
    for bounds in reversed(found):
        entries = [entries[start:end] for start, end in pairwise(bounds.tolist())]
    return entries
