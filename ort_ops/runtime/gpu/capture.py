"""Records a run of a session as a CUDA graph.

ONNX Runtime's own capture runs the model three times, serves only one thread and never frees a graph.
"""

import ctypes
import sys
from collections.abc import Callable
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

import onnxruntime as ort

from ort_ops import collector
from ort_ops.runtime.cuda_driver import Gpu, call, created, library

_THREAD_LOCAL = 1
_KERNEL, _COPY, _FILL, _HOST_FUNCTION, _EMPTY, _WAIT, _RECORD, _ALLOCATE, _FREE = 0, 1, 2, 3, 5, 6, 7, 10, 11
_IN_HOST, _IN_DEVICE, _MEMORY_TYPE = 1, 2, 2


def _doing_nothing() -> ctypes.Array[c_void_p]:
    """CUDA_HOST_NODE_PARAMS. The function is not Python's, which would wait for the interpreter's lock."""
    return (c_void_p * 2)(ctypes.cast(ctypes.pythonapi.Py_IsInitialized, c_void_p), None)


def _forget_last_error() -> None:
    """The CUDA runtime remembers a refused call, and ONNX Runtime would blame the next node that it runs for it."""
    major = ort.cuda_version.split(".")[0]
    ctypes.CDLL(f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}").cudaGetLastError()


class NotCaptured(Exception):
    """The run does something that a graph cannot repeat."""


class _CopyEnd(ctypes.Structure):
    _fields_ = (
        ("position", c_size_t * 4),
        ("kind", c_int),
        ("host", c_void_p),
        ("device", c_void_p),
        ("rest", c_size_t * 4),
    )

    def place(self) -> int:
        """Whose memory this is: the device's, the host's if it is pinned, or else 0."""
        found = c_uint()
        address = c_void_p(self.host if self.kind == _IN_HOST else self.device)
        return 0 if library().cuPointerGetAttribute(byref(found), _MEMORY_TYPE, address) else found.value


class _Copy(ctypes.Structure):
    """CUDA_MEMCPY3D."""

    _fields_ = (("source", _CopyEnd), ("target", _CopyEnd), ("extent", c_size_t * 3))


def _nodes_by_kind(graph: c_void_p) -> dict[int, list[c_void_p]]:
    count, kind = c_size_t(), c_int()
    call("cuGraphGetNodes", graph, None, byref(count))
    handles = (c_void_p * count.value)()
    call("cuGraphGetNodes", graph, handles, byref(count))
    found: dict[int, list[c_void_p]] = {}
    for node in map(c_void_p, handles):
        call("cuGraphNodeGetType", node, byref(kind))
        found.setdefault(kind.value, []).append(node)
    return found


def _is_from_nccl(node: c_void_p) -> bool:
    """Between machines, it needs such a host function on each launch."""
    parameters, found = (c_void_p * 2)(), (ctypes.c_char_p * 4)()  # the second is a Dl_info
    call("cuGraphHostNodeGetParams", node, parameters)
    if sys.platform == "linux":
        ctypes.CDLL(None).dladdr(c_void_p(parameters[0]), found)
    return b"libnccl" in (found[0] or b"")


def _make_repeatable(graph: c_void_p) -> None:
    """Check that the graph reads no host memory that may change."""
    nodes = _nodes_by_kind(graph)
    # Some kernels upload a table from pinned memory, which a host function frees when the run is over.
    # Without that function, the table stays as it is for as long as the session lives.
    releases = [node for node in nodes.pop(_HOST_FUNCTION, []) if not _is_from_nccl(node)]
    if len(releases) > 1 or nodes.keys() - {_KERNEL, _COPY, _FILL, _EMPTY, _WAIT, _RECORD, _ALLOCATE, _FREE}:
        raise NotCaptured("a node calls back to the host")
    for node in nodes.get(_COPY, ()):
        copy = _Copy()
        call("cuGraphMemcpyNodeGetParams", node, byref(copy))
        sources = (_IN_DEVICE, _IN_HOST) if releases else (_IN_DEVICE,)
        if copy.target.place() != _IN_DEVICE or copy.source.place() not in sources:
            raise NotCaptured("a node copies from or to the host")
    for node in releases:
        if _ALLOCATE in nodes or _FREE in nodes:  # the driver removes no node from such a graph
            call("cuGraphHostNodeSetParams", node, _doing_nothing())
        else:
            call("cuGraphDestroyNode", node)


class CudaGraph:
    def __init__(self, gpu: Gpu, run: Callable[[], None]) -> None:
        """Record what `run` puts on the stream. None of it is carried out yet."""
        graph, failure = c_void_p(), None
        with collector.paused():  # freeing another Trainer's memory now would spoil the recording
            call("cuStreamBeginCapture_v2", gpu.stream, _THREAD_LOCAL)
            try:
                run()
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                failure = str(error)
            finally:
                spoilt = library().cuStreamEndCapture(gpu.stream, byref(graph))
        try:
            if failure is not None or spoilt:
                _forget_last_error()
                raise NotCaptured(failure or "a node waits for the device")
            _make_repeatable(graph)
            ready = self._ready = created("cuGraphInstantiateWithFlags", graph, c_uint64(0))
        finally:
            if graph:
                library().cuGraphDestroy(graph)
        self._stream = gpu.stream
        gpu.release_with(self, lambda: library().cuGraphExecDestroy(ready))

    def launch(self) -> None:
        call("cuGraphLaunch", self._ready, self._stream)
