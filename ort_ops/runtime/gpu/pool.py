"""The memory that a Trainer's sessions work in; see kernels/memory_pool."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_size_t, c_uint64, c_void_p
from functools import cache

from ort_ops.runtime import libraries
from ort_ops.runtime.gpu.driver import Gpu


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(libraries.library_path("cuda"))
    library.OrtOpsPoolOpen.restype = c_void_p
    library.OrtOpsPoolSize.restype = c_size_t
    library.OrtOpsPoolFingerprint.restype = c_uint64
    return library


class Pool:
    """Where the device cannot make one, or `wanted` is false, ONNX Runtime's own allocator serves instead."""

    def __init__(self, gpu: Gpu, wanted: bool) -> None:
        handle = self._handle = c_void_p(_library().OrtOpsPoolOpen(gpu.index) if wanted else None)
        if self.works:
            gpu.release_with(self, lambda: _library().OrtOpsPoolClose(handle))

    @property
    def works(self) -> bool:
        return bool(self._handle)

    @property
    def size(self) -> int:
        return _library().OrtOpsPoolSize(self._handle) if self.works else 0

    def fingerprint(self) -> int:
        """Stands for the blocks that are taken now. A CUDA graph uses all others as it likes."""
        return _library().OrtOpsPoolFingerprint(self._handle)

    def provider_options(self) -> dict[str, str]:
        names = {"gpu_external_alloc": "OrtOpsPoolAllocate", "gpu_external_free": "OrtOpsPoolFree"}
        return {key: str(ctypes.cast(_library()[name], c_void_p).value) for key, name in names.items() if self.works}

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Sessions that this thread opens or runs meanwhile take their memory from here."""
        if not self.works:
            yield
            return
        _library().OrtOpsPoolUse(self._handle)
        try:
            yield
        finally:
            _library().OrtOpsPoolUse(None)
