"""The memory that a Trainer's sessions work in; see kernels/plugin/memory_pool.cu."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_size_t, c_uint64, c_void_p
from functools import cache

import onnxruntime as ort

from ort_ops.errors import BackendError
from ort_ops.runtime import libraries
from ort_ops.runtime.cuda_driver import Gpu


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(libraries.library_path("cuda"))
    library.OrtOpsPoolOpen.restype = c_void_p
    library.OrtOpsPoolLend.restype = c_bool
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

    @contextmanager
    def lent_through(self, options: ort.SessionOptions) -> Iterator[None]:
        """A session that is opened meanwhile, with these options, takes its memory from here for good."""
        if not self.works:
            yield
            return
        options.add_session_config_entry("session.use_env_allocators", "1")
        if not _library().OrtOpsPoolLend(self._handle, True):
            raise BackendError("ONNX Runtime refused our GPU memory pool. Run `ort-ops info`, and report this.")
        try:
            yield
        finally:
            _library().OrtOpsPoolLend(self._handle, False)
