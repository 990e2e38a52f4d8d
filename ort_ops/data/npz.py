"""Reads NumPy's .npz files a piece at a time, and never unpickles."""

import io
import math
import zipfile
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ort_ops import limits
from ort_ops.data.spool import DiskArray, Spool
from ort_ops.errors import InputError, nearest
from ort_ops.ragged.names import owner

_CHUNK_BYTES, _HEADER_BYTES = 2**22, 2**14  # NumPy takes no longer header


def read(path: Path, chosen: Mapping[str, Sequence[str]], ignored: Sequence[str]) -> dict[str, np.ndarray | DiskArray]:
    """The arrays by name; one that `chosen` gives to an input takes that input's name."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}
            if not members:
                raise InputError("holds no NumPy arrays. If it is a spreadsheet, save it as CSV; if a zip, unpack it.")
            for name in [name for name, count in Counter(archive.namelist()).items() if count > 1]:
                raise InputError(f"has two arrays named {name!r}. Join them, and save them again with numpy.savez.")
            if min(entry.header_offset for entry in archive.infolist()):
                raise InputError("is several files, one after the other. Join their arrays with numpy.concatenate.")
            for name in (*ignored, *(name for names in chosen.values() for name in names)):
                if name not in members:
                    raise InputError(f"has no array {name!r}. {nearest(name, members)}")
            if any(len(names) != 1 for names in chosen.values()):
                raise InputError("can give only one array to each target. Stack them.")
            renamed, arrays = {names[0]: port for port, names in chosen.items()}, {}
            for name, member in members.items():
                stem = owner(name, members) or name  # offsets go where their rows go
                if {name, stem}.isdisjoint(ignored) and (stem in renamed or stem not in chosen):
                    arrays[renamed.get(stem, stem) + name.removeprefix(stem)] = _array(archive, member, name)
            return arrays
    except InputError:
        raise
    except (
        zipfile.BadZipFile,
        zlib.error,
        ValueError,
        EOFError,
        RuntimeError,
        TypeError,
        SyntaxError,
        TokenError,
    ) as error:
        raise InputError(f"is truncated, or not an .npz file ({error}). Save it again with numpy.savez.") from None


def _array(archive: zipfile.ZipFile, member: str, name: str) -> np.ndarray | DiskArray:
    with archive.open(member) as file:
        start = io.BytesIO(file.read(_HEADER_BYTES))
    header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = header(start)
    if dtype.hasobject:
        raise InputError(
            f"holds pickled objects in {name!r}, which could run any code, and are never read. "
            "Save it as numbers, as text with astype(str), or as sequences with Ragged.to_dict."
        )
    needed, held = math.prod(shape) * dtype.itemsize, archive.getinfo(member).file_size - start.tell()
    if min(shape, default=0) < 0 or needed != held or (not needed and limits.extent(shape) > limits.MOST_EMPTY):
        raise InputError(
            f"is damaged: {name!r} declares the shape {list(shape)} of {dtype}, but holds {held:,} bytes. "
            "Save it again with numpy.savez."
        )
    if not needed:
        return np.zeros(shape, dtype)
    with archive.open(member) as file:
        file.read(start.tell())  # seeking would switch the checksum off
        return _contents(file, shape, dtype, by_column)


def _contents(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, by_column: bool) -> np.ndarray | DiskArray:
    needed = math.prod(shape) * dtype.itemsize
    if by_column or not shape:
        return np.frombuffer(_read(file, needed), dtype).reshape(shape, order="F")
    row_bytes = needed // shape[0]
    spool, stride = Spool(), max(1, _CHUNK_BYTES // row_bytes)
    for first in range(0, shape[0], stride):
        rows = min(stride, shape[0] - first)
        spool.append(np.frombuffer(_read(file, rows * row_bytes), dtype).reshape(rows, *shape[1:]))
    return spool.finish()


def _read(file: IO[bytes], count: int) -> bytearray:
    """In pieces, so that memory follows what the file holds and not what it claims."""
    data = bytearray()
    while len(data) < count:
        if not (piece := file.read(min(count - len(data), _CHUNK_BYTES))):
            raise EOFError("an array ends early")
        data += piece
    return data
