"""Copies a batch into one block. For a large batch this, and not the GPU, can set the pace."""

import ctypes
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ort_ops.runtime import libraries
from ort_ops.runtime.state import Feeds, Slot

_SHARE = 1 << 21  # bytes that are worth a thread to copy them
_THREADS = min(12, os.cpu_count() or 1)
_COPY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Staging:
    def __init__(self, backend: str) -> None:
        self._copy: Callable[[int, int, int], object] = ctypes.memmove
        if backend in libraries.NATIVE:
            self._copy = _COPY(("OrtOpsStreamingCopy", ctypes.CDLL(libraries.library_path(backend))))
        self._threads = ThreadPoolExecutor(_THREADS, "ort-ops-upload")

    def fill(self, block: np.ndarray, slots: Mapping[str, Slot], feeds: Feeds) -> None:
        if not (count := min(len(block) // _SHARE, _THREADS)):
            for name, array in feeds.items():
                slots[name].within(block)[...] = array
            return
        arrays = {slots[name].offset: np.ascontiguousarray(array) for name, array in feeds.items()}

        # Each copy waits for Python's lock when it returns, so a share is one stretch of the block.
        def copy(share: int) -> None:
            for offset, array in arrays.items():
                start = max(len(block) * share // count, offset)
                end = min(len(block) * (share + 1) // count, offset + array.nbytes)
                if start < end:
                    self._copy(block.ctypes.data + start, array.ctypes.data + start - offset, end - start)

        others = [self._threads.submit(copy, share) for share in range(1, count)]
        copy(0)
        for each in others:
            each.result()
