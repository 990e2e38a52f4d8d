"""Reads Parquet files through pyarrow, a batch of rows at a time."""

import math
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ort_ops.errors import InputError

_ROWS_AT_FIRST, _CHUNK_BYTES, _MOST_ROWS = 256, 2**22, 2**16
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


@contextmanager
def _reporting() -> Iterator[None]:
    import pyarrow  # here, as it takes long to load

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"is truncated, or not a Parquet file ({str(error).strip().rstrip('.')}).") from None


class ParquetTable:
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        with _reporting():
            self._file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
            self.names = [name for name in self._file.schema_arrow.names if not _PANDAS_INDEX.fullmatch(name)]

    def chunks(self, columns: Sequence[str], may_be_text: str | None) -> Iterator[dict[str, np.ndarray]]:
        shapes: dict[str, tuple[int, ...]] = {}
        start = 0
        with _reporting(), self._file:
            sample = next(self._file.iter_batches(_ROWS_AT_FIRST, columns=columns), None)
            if sample is None:
                return
            rows = min(_MOST_ROWS, math.ceil(_CHUNK_BYTES * len(sample) / max(sample.nbytes, 1)))
            for batch in self._file.iter_batches(rows, columns=columns):
                chunk = {name: _array(batch.column(name), name, start, name == may_be_text) for name in columns}
                for name, array in chunk.items():
                    if shapes.setdefault(name, array.shape[1:]) != array.shape[1:]:
                        raise InputError(_uneven(name, start))
                start += len(batch)
                yield chunk


def _uneven(name: str, row: int) -> str:
    return f"has lists of different lengths in column {name!r}, first at row {row} (from 0). Pad them to one length."


def _array(column: Any, name: str, start: int, may_be_text: bool) -> np.ndarray:
    import pyarrow
    from pyarrow import types

    shape = [len(column)]

    def row_of(flags: np.ndarray) -> int:
        return start + int(flags.argmax()) // math.prod(shape[1:])

    while True:
        if isinstance(column, pyarrow.ExtensionArray):
            column = column.storage
        if types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.null_count:
            row = row_of(column.is_null().to_numpy(zero_copy_only=False))
            raise InputError(f"has no value in column {name!r} at row {row} (from 0). Fill it in, or drop the row.")
        if not (
            types.is_list(column.type) or types.is_large_list(column.type) or types.is_fixed_size_list(column.type)
        ):
            break
        lengths = column.value_lengths().to_numpy()
        if (uneven := lengths != lengths[:1]).any():
            raise InputError(_uneven(name, row_of(uneven)))
        shape.append(int(lengths[0]) if len(lengths) else 0)
        column = column.flatten()
    if may_be_text and str(column.type) in ("string", "large_string", "string_view"):
        return np.array([sys.intern(label) for label in column.to_pylist()], object).reshape(shape)
    if types.is_decimal(column.type):
        column = column.cast(pyarrow.float64())
    if not (types.is_integer(column.type) or types.is_floating(column.type) or types.is_boolean(column.type)):
        raise InputError(f"has {column.type} in column {name!r}, but needs numbers. Convert it, or --ignore it.")
    array = column.to_numpy(zero_copy_only=False)
    if (bad := ~np.isfinite(array)).any():
        raise InputError(f"has {array[bad][0]} in column {name!r} at row {row_of(bad)} (from 0). Fix or drop the row.")
    return array.reshape(shape)
