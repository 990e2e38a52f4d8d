"""Rows of uneven length, held as an array of arrays until a batch of them is padded."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ort_ops.ragged import arrow


def of(rows: Iterable[Any]) -> np.ndarray:
    listed = list(rows)
    return np.fromiter(listed, object, len(listed))


def _is_row(row: Any) -> bool:
    if isinstance(row, list | tuple):
        return not any(isinstance(entry, list | tuple | np.ndarray) for entry in row)
    return getattr(row, "ndim", None) == 1


def holds_rows(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == object and array.size > 0 and _is_row(array.flat[0])


def rows_in(given: Any) -> np.ndarray | None:
    """None unless it is a list of flat lists or arrays."""
    given = given.to_pylist() if arrow.is_array(given) else given
    is_listed = isinstance(given, list | tuple) or (holds_rows(given) and given.ndim == 1)
    if not is_listed or not len(given) or not all(map(_is_row, given)):
        return None
    return of(np.array(row, object if _has_text(row) else None) for row in given)


def _has_text(row: Any) -> bool:
    return isinstance(row, list | tuple) and any(isinstance(entry, str | bytes) for entry in row)


def padded(rows: np.ndarray, fill: int, width: int | None = None) -> np.ndarray:
    """To the longest row's length, or to `width` if that is more."""
    kinds = [row.dtype for row in rows if len(row)]
    dtype = object if any(kind.kind not in "biuf" for kind in kinds) else np.result_type(np.int8, *kinds)
    found = np.full((len(rows), max(width or 0, *map(len, rows))), fill, dtype)
    for target, row in zip(found, rows, strict=True):
        target[: len(row)] = row
    return found
