"""Reads Parquet files through pyarrow, a batch of rows at a time."""

import math
import mmap
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ragged import arrow, levels
from ort_ops.ragged.tensor import with_levels

_ROWS_AT_FIRST, _CHUNK_BYTES, _MOST_ROWS = 256, 2**22, 2**16
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


@contextmanager
def _reporting() -> Iterator[None]:
    import pyarrow  # here, as it takes long to load

    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        if "too deeply nested" in str(error):
            raise InputError("nests lists or structs more deeply than pyarrow reads. Flatten them.") from None
        raise InputError(f"is truncated, or not a Parquet file ({str(error).strip().rstrip('.')}).") from None


class ParquetTable:
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        with _reporting():
            self._file = pyarrow.parquet.ParquetFile(
                path, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
            )
            self.names = [name for name in self._file.schema_arrow.names if not _PANDAS_INDEX.fullmatch(name)]
            _check_is_one_file(path, self._file.metadata)

    def chunks(
        self, columns: Sequence[str], may_be_text: str | None, depths: Mapping[str, int]
    ) -> Iterator[dict[str, Any]]:
        shapes: dict[str, tuple[int, ...]] = {}
        start = 0
        with _reporting(), self._file:
            sample = next(self._file.iter_batches(_ROWS_AT_FIRST, columns=columns), None)
            if sample is None:
                return
            rows = min(_MOST_ROWS, math.ceil(_CHUNK_BYTES * len(sample) / max(sample.nbytes, 1)))
            for batch in self._file.iter_batches(rows, columns=columns):
                chunk = {
                    name: _column(batch.column(name), name, start, name == may_be_text, depths.get(name, 0))
                    for name in columns
                }
                for name, data in chunk.items():
                    array = data.values if name in depths else data
                    if len(array) and shapes.setdefault(name, array.shape[1:]) != array.shape[1:]:
                        raise InputError(_uneven(name, start))
                start += len(batch)
                yield chunk


def _check_is_one_file(path: Path, metadata: Any) -> None:
    """Of files that were joined byte by byte, pyarrow would read the first one's rows alone."""
    end = 0
    if metadata.num_row_groups:
        group = metadata.row_group(metadata.num_row_groups - 1)
        for column in map(group.column, range(group.num_columns)):
            end = max(end, (column.dictionary_page_offset or column.data_page_offset) + column.total_compressed_size)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        if contents.find(b"PAR1PAR1", min(end, len(contents))) >= 0:
            raise InputError(
                "is several Parquet files, one after the other. Join their tables with pyarrow.concat_tables."
            )


def _uneven(name: str, row: int) -> str:
    return f"has lists of different lengths in column {name!r}, first at row {row} (from 0). Pad them to one length."


def _column(column: Any, name: str, start: int, may_be_text: bool, depth: int) -> Any:
    """An array, or a Ragged if `depth` is not 0."""
    import pyarrow
    from pyarrow import types

    try:
        flat, found, shape = arrow.unnest(column, depth)
    except arrow.NullEntry as null:
        row = start + null.entry
        raise InputError(
            f"has no value in column {name!r} at row {row} (from 0). Fill it in, or drop the row."
        ) from None
    except arrow.UnevenRows as uneven:
        raise InputError(_uneven(name, start + uneven.entry)) from None
    if len(found) < depth:
        raise InputError(
            f"has {column.type} in column {name!r}, but a ragged input needs lists {depth} deep. Convert it, or "
            "--ignore it."
        )
    if may_be_text and arrow.is_text(flat.type):
        return with_levels(np.array([sys.intern(label) for label in flat.to_pylist()], object).reshape(shape), found)
    if types.is_decimal(flat.type) or (depth and types.is_null(flat.type)):
        flat = flat.cast(pyarrow.float64())
    if not (types.is_integer(flat.type) or types.is_floating(flat.type) or types.is_boolean(flat.type)):
        raise InputError(f"has {flat.type} in column {name!r}, but needs numbers. Convert it, or --ignore it.")
    array = flat.to_numpy(zero_copy_only=False)
    if (bad := ~np.isfinite(array)).any():
        row = start + levels.outermost(found, int(bad.argmax()) // math.prod(shape[1:]))
        raise InputError(f"has {array[bad][0]} in column {name!r} at row {row} (from 0). Fix or drop the row.")
    return with_levels(array.reshape(shape), found)
