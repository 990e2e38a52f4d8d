"""Moves tensors between the processes: by MPI in the host's memory, and by NCCL on GPUs."""

import ctypes
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np

from ort_ops.errors import BackendError
from ort_ops.runtime.cuda_driver import Event, Gpu, Memory, created
from ort_ops.runtime.processes.group import Group

Span = tuple[int, int, int]  # an address, a number of bytes, and the process that has their contents
_LONGEST_MESSAGE = 2**30  # bytes; an older MPI counts in 32 bits
_NCCL_TYPES, _NCCL_BYTES, _NCCL_SUM = {"float32": 7, "float64": 8}, 1, 0
_NON_BLOCKING, _URGENT = 1, -5  # the driver takes the nearest priority that it has


class Buffer(ABC):
    """Memory whose contents are replaced by their sum over the processes."""

    address: int

    @abstractmethod
    def fill(self, contents: np.ndarray) -> None: ...

    @abstractmethod
    def read(self, into: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def wait(self) -> None:
        """What is done next on the device sees the sum."""


class Channel(ABC):
    is_on_gpu: bool

    @abstractmethod
    def buffer(self, count: int, dtype: np.dtype) -> Buffer: ...

    @abstractmethod
    def broadcast(self, spans: Sequence[Span]) -> None: ...


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array, 1 + array.nbytes // _LONGEST_MESSAGE)


class _HostBuffer(Buffer):
    def __init__(self, channel: "Mpi", count: int, dtype: np.dtype) -> None:
        self._channel, self._array, self._requests = channel, np.zeros(count, dtype), list[Any]()
        self.address = self._array.ctypes.data

    def fill(self, contents: np.ndarray) -> None:
        self._array[:] = contents

    def read(self, into: np.ndarray) -> np.ndarray:
        into[...] = self._array[: into.size].reshape(into.shape)
        return into

    def start(self) -> None:
        mpi, running = self._channel.mpi, self._channel.running
        self._requests = [self._channel.comm.Iallreduce(mpi.IN_PLACE, piece) for piece in _pieces(self._array)]
        running[:] = [*filter(None, running), *self._requests]
        mpi.Request.Testsome(running)  # MPI works on the earlier ones only while it is called

    def wait(self) -> None:
        self._channel.mpi.Request.Waitall(self._requests)


class Mpi(Channel):
    is_on_gpu = False

    def __init__(self, group: Group) -> None:
        from mpi4py import MPI

        self.mpi: Any = MPI
        self.comm, self.running = group.comm, list[Any]()

    def buffer(self, count: int, dtype: np.dtype) -> Buffer:
        return _HostBuffer(self, count, dtype)

    def broadcast(self, spans: Sequence[Span]) -> None:
        arrays = ((np.frombuffer(self.mpi.buffer.fromaddress(at, size), np.uint8), root) for at, size, root in spans)
        self.mpi.Request.Waitall([self.comm.Ibcast(piece, root) for array, root in arrays for piece in _pieces(array)])


class _Identifier(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * 128),)


@cache
def _nccl() -> ctypes.CDLL:
    # Registering buffers would need all processes to capture their graphs on the same steps.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    wheels = (each for name in ("nvidia-nccl-cu13", "nvidia-nccl-cu12") for each in metadata.distributions(name=name))
    path = next((str(each.locate_file("nvidia/nccl/lib/libnccl.so.2")) for each in wheels), "libnccl.so.2")
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise BackendError(f"Distributed GPUs need NCCL: {error}. Run: pip install nvidia-nccl-cu13") from None


def _call(name: str, *arguments: Any) -> None:
    if result := getattr(_nccl(), name)(*arguments):
        _nccl().ncclGetErrorString.restype = c_char_p
        raise BackendError(
            f"NCCL failed: {_nccl().ncclGetErrorString(result).decode()}. Each process needs a GPU of its own; "
            "NCCL_DEBUG=WARN says more."
        )


@cache
def _communicator(group: Group, device: int) -> tuple[c_void_p, c_void_p]:
    """With the stream for all of its work, which is not the step's, so that the two overlap."""
    identifier, comm = _Identifier(), c_void_p()
    group.each(lambda: bool(_nccl()))
    group.on_first(lambda: _call("ncclGetUniqueId", byref(identifier)))
    identifier = _Identifier.from_buffer_copy(group.of(0, bytes(identifier)))
    with group.waiting():
        _call("ncclCommInitRank", byref(comm), group.size, identifier, group.rank)
    return comm, created("cuStreamCreateWithPriority", _NON_BLOCKING, c_int(_URGENT))


class _GpuBuffer(Buffer):
    def __init__(self, channel: "Nccl", count: int, dtype: np.dtype) -> None:
        self._channel, self._memory = channel, Memory(channel.gpu, count * dtype.itemsize)
        self._layout, self.address = (c_size_t(count), _NCCL_TYPES[dtype.name]), self._memory.address
        self._filled, self._summed = Event(channel.gpu), Event(channel.gpu)
        self.fill(np.zeros(count, dtype))

    def fill(self, contents: np.ndarray) -> None:
        self._memory.write(0, contents)

    def read(self, into: np.ndarray) -> np.ndarray:
        return self._memory.read(0, into)

    def start(self) -> None:
        channel, place = self._channel, c_void_p(self.address)
        self._filled.record(channel.gpu.stream)
        self._filled.hold_back(channel.stream)
        _call("ncclAllReduce", place, place, *self._layout, _NCCL_SUM, channel.comm, channel.stream)
        self._summed.record(channel.stream)

    def wait(self) -> None:
        self._summed.hold_back(self._channel.gpu.stream)


class Nccl(Channel):
    is_on_gpu = True

    def __init__(self, group: Group, gpu: Gpu) -> None:
        gpu.enter()
        self.gpu, (self.comm, self.stream) = gpu, _communicator(group, gpu.index)

    def buffer(self, count: int, dtype: np.dtype) -> Buffer:
        return _GpuBuffer(self, count, dtype)

    def broadcast(self, spans: Sequence[Span]) -> None:
        _call("ncclGroupStart")
        for address, size, root in spans:
            place = c_void_p(address)
            _call("ncclBroadcast", place, place, c_size_t(size), _NCCL_BYTES, root, self.comm, self.gpu.stream)
        _call("ncclGroupEnd")
