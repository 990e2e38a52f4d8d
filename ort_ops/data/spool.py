"""Collects rows in a temporary file once they outgrow memory, where they can still be shuffled."""

import math
import tempfile
import weakref
from typing import IO

import numpy as np

from ort_ops.errors import InputError

LARGEST_IN_MEMORY = 32 * 2**20  # bytes, for each array


class DiskArray:
    """Rows in a file. They are read and not mapped, so they never count as this process's memory."""

    def __init__(self, file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> None:
        self._file, self.dtype, self.shape = file, dtype, shape
        weakref.finalize(self, file.close)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        data = bytearray()
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)  # a sequence's rows are read in one go
        for row, count in zip(rows[starts].tolist(), np.diff(starts, append=len(rows)).tolist(), strict=True):
            self._file.seek(row * size)
            data += self._file.read(count * size)
        return np.frombuffer(data, self.dtype).reshape(len(rows), *self.shape[1:])


class Spool:
    """Takes chunks of rows, all of one type and row shape."""

    def __init__(self) -> None:
        self._chunks: list[np.ndarray] = []
        self._file: IO[bytes] | None = None
        self._rows = self._bytes = 0

    def append(self, chunk: np.ndarray) -> None:
        self._like = chunk[:0].copy()
        self._chunks.append(chunk)
        self._rows, self._bytes = self._rows + len(chunk), self._bytes + chunk.nbytes
        if self._bytes > LARGEST_IN_MEMORY and chunk.dtype.kind not in "OUS":
            try:
                self._file = self._file or tempfile.TemporaryFile(prefix="ort-ops-")  # noqa: SIM115
                self._file.writelines(each.tobytes() for each in self._chunks)
                self._file.flush()
            except OSError as error:
                raise InputError(
                    f"Cannot keep the data in '{tempfile.gettempdir()}': {error.strerror}. Set TMPDIR to a larger disk."
                ) from None
            self._chunks.clear()

    def finish(self) -> np.ndarray | DiskArray:
        if self._file is None:
            return np.concatenate(self._chunks)
        return DiskArray(self._file, self._like.dtype, (self._rows, *self._like.shape[1:]))
