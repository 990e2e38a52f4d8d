"""Reads NumPy's .npz files a piece at a time, and never unpickles."""

import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ort_ops.errors import InputError, nearest
from ort_ops.graph.ragged.names import owner
from ort_ops.training.data.spool import DiskArray, Spool

_CHUNK_BYTES = 2**22


def read(path: Path, chosen: Mapping[str, Sequence[str]], ignored: Sequence[str]) -> dict[str, np.ndarray | DiskArray]:
    """The arrays by name; one that `chosen` gives to an input takes that input's name."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist() if name.endswith(".npy")}
            if not members:
                raise InputError("holds no NumPy arrays. If it is a spreadsheet, save it as CSV; if a zip, unpack it.")
            for name in (*ignored, *(name for names in chosen.values() for name in names)):
                if name not in members:
                    raise InputError(f"has no array {name!r}. {nearest(name, members)}")
            if any(len(names) != 1 for names in chosen.values()):
                raise InputError("can give only one array to each target. Stack them.")
            renamed, arrays = {names[0]: port for port, names in chosen.items()}, {}
            for name, member in members.items():
                stem = owner(name, members) or name  # offsets go where their rows go
                if {name, stem}.isdisjoint(ignored) and (stem in renamed or stem not in chosen):
                    with archive.open(member) as file:
                        arrays[renamed.get(stem, stem) + name.removeprefix(stem)] = _array(file, name)
            return arrays
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"is truncated, or not an .npz file ({error}). Save it again with numpy.savez.") from None


def _array(file: IO[bytes], name: str) -> np.ndarray | DiskArray:
    header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, by_column, dtype = header(file)
    if dtype.hasobject:
        raise InputError(
            f"holds pickled objects in {name!r}, which could run any code, and are never read. "
            "Save it as numbers, as text with astype(str), or as sequences with Ragged.to_dict."
        )
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if by_column or not shape or not shape[0] * row_bytes:
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
    spool, stride = Spool(), max(1, _CHUNK_BYTES // row_bytes)
    for start in range(0, shape[0], stride):
        rows = min(stride, shape[0] - start)
        spool.append(np.frombuffer(file.read(rows * row_bytes), dtype).reshape(rows, *shape[1:]))
    return spool.finish()
