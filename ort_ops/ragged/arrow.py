"""Converts between Arrow's list arrays and rows with offsets. pyarrow is slow to load, so it is imported late."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ragged import levels


class NullEntry(InputError):
    def __init__(self, entry: int) -> None:
        super().__init__(f"The Arrow array has a null in entry {entry}. Fill it in (fill_null), or drop that entry.")
        self.entry = entry


class UnevenRows(InputError):
    def __init__(self, entry: int) -> None:
        super().__init__(f"The Arrow array has rows of different lengths, first in entry {entry}. Make all rows alike.")
        self.entry = entry


def is_array(given: Any) -> bool:
    pyarrow = sys.modules.get("pyarrow")
    return pyarrow is not None and isinstance(given, pyarrow.Array | pyarrow.ChunkedArray)


def is_table(given: Any) -> bool:
    pyarrow = sys.modules.get("pyarrow")
    return pyarrow is not None and isinstance(given, pyarrow.Table | pyarrow.RecordBatch)


def is_list(kind: Any) -> bool:
    from pyarrow import types

    tests = types.is_list, types.is_large_list, types.is_fixed_size_list, types.is_list_view, types.is_large_list_view
    return any(test(kind) for test in tests)


def is_text(kind: Any) -> bool:
    return str(kind) in ("string", "large_string", "string_view")


def unnest(column: Any, depth: int | None) -> tuple[Any, list[np.ndarray], tuple[int, ...]]:
    """The flat Arrow array inside all lists, the offsets of `depth` levels, and the shape that it has as rows.

    By default, only the innermost lists of fixed size belong to the rows. There are fewer levels if there are no more.
    """
    import pyarrow
    from pyarrow import types

    if isinstance(column, pyarrow.ChunkedArray):
        column = column.combine_chunks() if column.num_chunks else pyarrow.array([], column.type)
    found: list[np.ndarray] = []
    fixed: list[int | None] = []
    while True:
        if isinstance(column, pyarrow.ExtensionArray):
            column = column.storage
        if types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.null_count:
            raise NullEntry(levels.outermost(found, int(column.is_null().to_numpy(zero_copy_only=False).argmax())))
        if not is_list(column.type):
            break
        # A slice's own offsets point into its parent; its lengths and `flatten` do not.
        found.append(levels.from_counts(column.value_lengths().to_numpy()))
        fixed.append(column.type.list_size if types.is_fixed_size_list(column.type) else None)
        column = column.flatten()
    if depth is None:
        depth = max((level + 1 for level, size in enumerate(fixed) if size is None), default=1)
    sizes = []
    for level in range(depth, len(found)):
        counts = np.diff(found[level])
        if (uneven := counts != counts[:1]).any():
            raise UnevenRows(levels.outermost(found[:level], int(uneven.argmax())))
        sizes.append(int(counts[0]) if len(counts) else fixed[level] or 0)
    return column, found[:depth], (len(found[depth]) - 1 if sizes else len(column), *sizes)


def flatten(column: Any, depth: int | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """The rows and offsets of `depth` levels."""
    import pyarrow
    from pyarrow import types

    if not is_array(column):
        raise InputError(f"This is a {type(column).__name__}, but must be an Arrow array or a table's column.")
    flat, found, shape = unnest(column, depth)
    if len(found) < (needed := 1 if depth is None else depth):
        raise InputError(f"The Arrow array has type {column.type}, but needs lists {needed} deep.")
    if types.is_decimal(flat.type) or types.is_null(flat.type):  # lists that are all empty have the type null
        flat = flat.cast(pyarrow.float64())
    if not any(test(flat.type) for test in (types.is_integer, types.is_floating, types.is_boolean, is_text)):
        raise InputError(f"The Arrow array holds {flat.type}, but needs numbers or text. Convert it.")
    return flat.to_numpy(zero_copy_only=False).reshape(shape), found


def nest(values: np.ndarray, found: Sequence[np.ndarray]) -> Any:
    import pyarrow

    try:
        column = pyarrow.array(values.reshape(-1))
    except pyarrow.ArrowException:
        raise InputError(f"Arrow cannot hold {values.dtype.name}. Convert the values with astype.") from None
    for axis in reversed(range(1, values.ndim)):
        if size := values.shape[axis]:
            column = pyarrow.FixedSizeListArray.from_arrays(column, size)
        else:
            column = pyarrow.array([[]] * math.prod(values.shape[:axis]), pyarrow.list_(column.type, 0))
    for bounds in reversed(found):
        column = pyarrow.LargeListArray.from_arrays(bounds, column)
    return column
