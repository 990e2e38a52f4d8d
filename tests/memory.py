"""Measuring how a process's memory grows, for the tests that look for leaks."""

import ctypes
import gc
import importlib
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

_PR_SET_THP_DISABLE = 41


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    ]


def growth(work, *arguments):
    """Call `work(mark, *arguments)` in a new process, and return the bytes gained from each `mark()` to the next.

    The larger of two gains counts: malloc's bytes in use, which show a leak that fills gaps in the heap, and the
    resident size, which shows one that bypasses malloc.
    """
    if sys.platform != "linux" or not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs Linux with glibc 2.33 or newer")
    command = [sys.executable, "-m", __name__, work.__module__, work.__name__, *arguments]
    environment = {**os.environ, "PYTHONMALLOC": "malloc"}
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return np.diff(np.loadtxt(done.stdout.splitlines(), int), axis=0).max(axis=1)


def _main(module, function, *arguments):
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype = _Heap
    # Linux otherwise fills gaps with huge pages when it chooses, and even an idle process gains up to 16 MiB at once.
    assert libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0

    def mark():
        gc.collect()
        libc.malloc_trim(0)
        heap = libc.mallinfo2()
        print(heap.uordblks + heap.hblkhd, int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)

    getattr(importlib.import_module(module), function)(mark, *arguments)


if __name__ == "__main__":
    _main(*sys.argv[1:])
