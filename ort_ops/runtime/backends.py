"""Finds out which back ends work on this machine, and why the others do not."""

import contextlib
import ctypes
import importlib.util
import io
from collections.abc import Callable
from functools import cache
from importlib import metadata

import numpy as np
import onnxruntime as ort

from ort_ops.errors import BackendError, nearest
from ort_ops.graph.builder import Builder
from ort_ops.ops import elementwise_mul
from ort_ops.runtime import libraries
from ort_ops.runtime.gpu.driver import library as driver_library
from ort_ops.runtime.libraries import check_runtime

BACKENDS = ("cuda", "cpu", "python", "standard")
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_AUTOMATIC = ("cuda", "cpu", "standard")
_OLDEST_DRIVER = 13000  # as cuDriverGetVersion counts


def default_providers(backend: str, tf32: bool = False) -> list:
    # TF32 keeps 10 bits of each float32 operand, which nobody should get unasked.
    # A timed search for convolution algorithms may choose differently in each session, and so change bits.
    options = {"use_tf32": str(int(tf32)), "cudnn_conv_algo_search": "HEURISTIC"}
    return [(CUDA, options), CPU] if backend == "cuda" else [CPU]


def resolve(backend: str) -> str:
    """The back end to use for this name. One that was asked for and does not work is an error."""
    check_runtime()
    if backend == "auto":
        return next(name for name in _AUTOMATIC if problem(name) is None)
    if backend not in BACKENDS:
        raise BackendError(f"There is no back end {backend!r}. {nearest(backend, ('auto', *BACKENDS))}")
    if (reason := problem(backend)) is not None:
        raise BackendError(f"The {backend} back end does not work here. {reason}")
    return backend


@cache
def problem(backend: str) -> str | None:
    """Why a back end does not work here and what to do about it; None if it works."""
    try:
        check_runtime()
        _PROBES[backend]()
    except BackendError as error:
        return str(error)
    return None


def installed_runtimes() -> dict[str, str]:
    """The versions of ONNX Runtime's packages. They share one folder, so more than one is trouble."""
    names = ("onnxruntime", "onnxruntime-gpu")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _run_a_kernel(backend: str) -> None:
    g = Builder()
    x = g.input("x", "float32", [1])
    model = g.model(y=elementwise_mul(x, x)).SerializeToString()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    libraries.register(options, backend)
    try:
        session = ort.InferenceSession(model, options, default_providers(backend), enable_fallback=0)
        session.run(None, {"x": np.ones(1, np.float32)})
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise BackendError(f"A test kernel failed: {error}") from None
    if backend == "cuda" and CUDA not in session.get_providers():
        raise BackendError(
            "ONNX Runtime could not load CUDA's libraries. Run: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )


def _check_driver() -> None:
    try:
        driver = driver_library()
    except OSError:
        raise BackendError("No NVIDIA driver was found. It needs an NVIDIA GPU with driver 580 or newer.") from None
    devices, version = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(devices)) or not devices.value:
        raise BackendError("The NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < _OLDEST_DRIVER:
        raise BackendError(f"The NVIDIA driver stops at CUDA {version.value // 1000}. Install driver 580 or newer.")


def _probe_cuda() -> None:
    _check_driver()
    if CUDA not in ort.get_available_providers():
        raise BackendError(
            "This ONNX Runtime has no CUDA provider. "
            "Run: pip uninstall onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    with contextlib.redirect_stdout(io.StringIO()):  # it prints about libraries that we do not need
        ort.preload_dlls()
    _run_a_kernel("cuda")


def _probe_python() -> None:
    if importlib.util.find_spec("onnxruntime_extensions") is None:
        raise BackendError("onnxruntime-extensions is not installed. Run: pip install onnxruntime-extensions")


_PROBES: dict[str, Callable[[], None]] = {
    "cuda": _probe_cuda,
    "cpu": lambda: _run_a_kernel("cpu"),
    "python": _probe_python,
    "standard": lambda: None,
}
