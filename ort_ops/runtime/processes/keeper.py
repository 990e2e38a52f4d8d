"""Answers the Send and Receive kernels of a running step; see kernels/ops/exchange/operator.h."""

import ctypes
import weakref
from collections.abc import Sequence
from functools import cache

import numpy as np

from ort_ops.runtime import libraries
from ort_ops.runtime.processes.buckets import Bucket
from ort_ops.runtime.processes.channels import Channel
from ort_ops.runtime.processes.group import end_job

_START, _WAIT = 1, 2
_KEEPERS: weakref.WeakValueDictionary[int, "Keeper"] = weakref.WeakValueDictionary()  # by each bucket's key


@ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_int64] * 4)
def _answer(key: int, request: int, size: int, is_on_gpu: int) -> int | None:
    try:
        return _KEEPERS[key].answer(key, request, size, bool(is_on_gpu)) if key in _KEEPERS else None
    except BaseException as error:  # the others may be in the middle of this exchange
        end_job(f"An exchange between the processes failed: {error!r}")


@cache
def _connect(backend: str) -> None:
    ctypes.CDLL(libraries.library_path(backend)).OrtOpsSetBucketKeeper(_answer)


class Keeper:
    def __init__(self, buckets: Sequence[Bucket], channel: Channel, backend: str) -> None:
        self._buckets, self.channel = buckets, channel
        self._places = {bucket.key: index for index, bucket in enumerate(buckets)}
        self._buffers = [channel.buffer(each.size // each.dtype.itemsize, each.dtype) for each in buckets]
        self.sent = 0  # of this step's buckets
        _KEEPERS.update(dict.fromkeys(self._places, self))
        _connect(backend)

    def answer(self, key: int, request: int, size: int, is_on_gpu: bool) -> int | None:
        buffer = self._buffers[place := self._places[key]]
        if size != self._buckets[place].size or is_on_gpu != self.channel.is_on_gpu:
            return None
        if request == _START:
            buffer.start()
            self.sent = place + 1
        elif request == _WAIT:
            buffer.wait()
        return buffer.address

    @property
    def has_reported(self) -> bool:
        return self.sent == len(self._buckets)

    def play_along(self, reports: np.ndarray) -> np.ndarray:
        """After a run that failed halfway, send zeros for the rest, so that the others can finish. Sums the reports."""
        for bucket, buffer in zip(self._buckets[self.sent :], self._buffers[self.sent :], strict=True):
            contents = np.zeros(bucket.size // bucket.dtype.itemsize, bucket.dtype)
            if bucket is self._buckets[-1]:
                contents[: reports.size] = reports.ravel()
            buffer.fill(contents)
            buffer.start()
        for buffer in self._buffers:
            buffer.wait()
        return self._buffers[-1].read(np.empty_like(reports))
