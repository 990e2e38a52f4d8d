"""The few calls of the CUDA driver that a Trainer needs, and what owns their resources."""

from __future__ import annotations

import copy
import ctypes
import sys
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint8, c_void_p
from functools import cache
from typing import Any, ClassVar

import numpy as np

from ort_ops.errors import BackendError

_OUT_OF_MEMORY, _NOT_READY = 2, 600
_BLOCKING, _NO_TIMING = 0, 2
_MAJOR, _MINOR = 75, 76  # of the compute capability


@cache
def library() -> ctypes.CDLL:
    """Raises OSError if there is no driver."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(result: int) -> None:
    if result == _OUT_OF_MEMORY:
        raise BackendError("The GPU is out of memory. Free some, train fewer weights, or use smaller batches.")
    if result:
        text = c_char_p(b"unknown error")
        library().cuGetErrorString(result, byref(text))
        raise BackendError(f"CUDA failed: {(text.value or b'').decode()} ({result}).")


def call(name: str, *arguments: Any) -> None:
    check(getattr(library(), name)(*arguments))


def created(name: str, *arguments: Any) -> c_void_p:
    """The handle that a call gives through its first argument."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


class Gpu:
    """One device, and the stream that all of a Trainer's work is on."""

    # Streams are never destroyed, since a session may outlive the Trainer that lent it one.
    _spare_streams: ClassVar[dict[int, list[c_void_p]]] = defaultdict(list)
    _turns: ClassVar[dict[int, threading.RLock]] = {}

    def __init__(self, index: int) -> None:
        device = c_int()
        call("cuInit", 0)
        call("cuDeviceGet", byref(device), index)
        self.index, self.context = index, created("cuDevicePrimaryCtxRetain", device)
        major, minor = c_int(), c_int()
        call("cuDeviceGetAttribute", byref(major), _MAJOR, device)
        call("cuDeviceGetAttribute", byref(minor), _MINOR, device)
        self.generation = 10 * major.value + minor.value
        # Held while ONNX Runtime works, which would spoil another thread's capture.
        self.turn = self._turns.setdefault(index, threading.RLock())
        self.enter()
        self.stream, self.upload_stream = self._borrow_stream(), self._borrow_stream()

    def _borrow_stream(self) -> c_void_p:
        spare = self._spare_streams[self.index]
        # While a blocking stream is captured, work on the default stream fails, rather than escapes the graph.
        stream = spare.pop() if spare else created("cuStreamCreate", _BLOCKING)
        weakref.finalize(self, spare.append, stream)
        return stream

    def enter(self) -> None:
        """Make this the calling thread's device."""
        call("cuCtxSetCurrent", self.context)

    def wait(self) -> None:
        self.enter()
        call("cuStreamSynchronize", self.stream)

    def release_with(self, owner: object, release: Callable[[], object]) -> None:
        """Call `release` when the owner is gone and the work that was started is done."""
        weakref.finalize(owner, self._release, release).atexit = False

    def _release(self, release: Callable[[], object]) -> None:
        driver = library()
        if not driver.cuCtxPushCurrent_v2(self.context):  # it fails in a forked process, which owns nothing
            driver.cuStreamSynchronize(self.stream)
            driver.cuStreamSynchronize(self.upload_stream)
            release()
            driver.cuCtxPopCurrent_v2(byref(c_void_p()))

    def copy(self, target: int, source: int, size: int, stream: c_void_p | None = None) -> None:
        """Start a copy between any two kinds of memory."""
        if size:
            call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), stream or self.stream)


class Memory:
    """A block on the device."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        handle = created("cuMemAlloc_v2", c_size_t(max(size, 1)))
        self.address, self.size, self._gpu = int(handle.value or 0), size, gpu
        gpu.release_with(self, lambda: library().cuMemFree_v2(handle))

    def write(self, offset: int, array: np.ndarray) -> None:
        array = np.array(array, order="C", copy=None)
        self.start_writing(offset, array)
        self._gpu.wait()

    def start_writing(self, offset: int, array: np.ndarray) -> None:
        """The driver has read the array by the time this returns, unless its memory is pinned."""
        self._gpu.enter()
        self._gpu.copy(self.address + offset, array.ctypes.data, array.nbytes)

    def read(self, offset: int, array: np.ndarray) -> np.ndarray:
        self._gpu.enter()
        self._gpu.copy(array.ctypes.data, self.address + offset, array.nbytes)
        self._gpu.wait()
        return array


class PinnedMemory:
    """A block on the host that the device can copy from and to while the host goes on."""

    _whole: PinnedMemory | None = None  # that a part keeps alive

    def __init__(self, gpu: Gpu, size: int) -> None:
        handle = created("cuMemAllocHost_v2", c_size_t(max(size, 1)))
        self.address, self.size = int(handle.value or 0), size
        self.bytes = np.ctypeslib.as_array((c_uint8 * size).from_address(self.address))
        gpu.release_with(self, lambda: library().cuMemFreeHost(handle))

    def part(self, offset: int, size: int) -> PinnedMemory:
        """Pinning takes a millisecond, however small the block."""
        part = copy.copy(self)
        part.address, part.size, part.bytes = self.address + offset, size, self.bytes[offset : offset + size]
        part._whole = self
        return part


class Event:
    """A point in a stream. Until it is first recorded, it counts as passed."""

    def __init__(self, gpu: Gpu) -> None:
        handle = self._handle = created("cuEventCreate", _NO_TIMING)
        gpu.release_with(self, lambda: library().cuEventDestroy_v2(handle))

    def record(self, stream: c_void_p) -> None:
        call("cuEventRecord", self._handle, stream)

    def hold_back(self, stream: c_void_p) -> None:
        call("cuStreamWaitEvent", stream, self._handle, 0)

    def has_passed(self) -> bool:
        result = library().cuEventQuery(self._handle)
        check(0 if result == _NOT_READY else result)
        return not result

    def wait(self) -> None:
        call("cuEventSynchronize", self._handle)
