"""Finds out which back ends work on this machine, and why the others do not."""

import contextlib
import ctypes
import importlib.util
import io
import warnings
from collections.abc import Sequence
from functools import cache
from importlib import metadata
from typing import Any

import numpy as np
import onnxruntime as ort

from ort_ops.builder import Builder
from ort_ops.errors import BackendError, nearest
from ort_ops.ops import elementwise_mul
from ort_ops.runtime import libraries
from ort_ops.runtime.cuda_driver import library as driver_library
from ort_ops.runtime.libraries import check_runtime

BACKENDS = ("cuda", "cpu", "python", "standard")
CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_AUTOMATIC = ("cuda", "cpu", "standard")
_OLDEST_DRIVER = 13000  # as cuDriverGetVersion counts


def default_providers(backend: str, tf32: bool = False) -> list:
    return with_defaults([CUDA, CPU] if backend == "cuda" else [CPU], tf32)


def with_defaults(providers: Sequence[Any], tf32: bool = False) -> list:
    """The providers, with our settings for CUDA wherever the caller has given none."""
    # TF32 keeps 10 bits of each float32 operand, which nobody should get unasked.
    # A timed search for convolution algorithms may choose differently in each session, and so change bits.
    ours = {"use_tf32": str(int(tf32)), "cudnn_conv_algo_search": "HEURISTIC"}
    pairs = zip(provider_names(providers), providers, strict=True)
    return [(CUDA, ours | cuda_options([entry])) if name == CUDA else entry for name, entry in pairs]


def provider_names(providers: Any) -> list[str]:
    return [entry if isinstance(entry, str) else entry[0] for entry in providers or ()]


def cuda_options(providers: Any) -> dict[str, str]:
    given = (entry[1] for entry in providers or () if not isinstance(entry, str) and entry[0] == CUDA)
    return {key: str(value) for key, value in next(given, {}).items()}


def resolve(backend: str, device: int = 0) -> str:
    """The back end to use for this name. One that was asked for and does not work is an error."""

    def problem_of(name: str) -> str | None:
        return problem(name, device) if name == "cuda" and device else problem(name)

    check_runtime()
    if backend == "auto":
        chosen = next(name for name in _AUTOMATIC if problem_of(name) is None)
        if chosen != "cuda" and gpu_count():
            warnings.warn(
                f"This machine has a GPU, but the {chosen} back end runs instead. {problem_of('cuda')} "
                f"To use no GPU, pass backend={chosen!r} (--backend {chosen}).",
                stacklevel=1,
            )
        return chosen
    if backend not in BACKENDS:
        raise BackendError(f"There is no back end {backend!r}. {nearest(backend, ('auto', *BACKENDS))}")
    if (reason := problem_of(backend)) is not None:
        raise BackendError(f"The {backend} back end does not work here. {reason}")
    return backend


@cache
def problem(backend: str, device: int = 0) -> str | None:
    """Why a back end does not work here and what to do about it; None if it works. `device` is the GPU to try."""
    try:
        check_runtime()
        if backend == "cuda":
            _probe_cuda(device)
        elif backend == "cpu":
            _run_a_kernel(backend, [CPU])
        elif backend == "python":
            _probe_python()
    except BackendError as error:
        return str(error)
    return None


def installed_runtimes() -> dict[str, str]:
    """The versions of ONNX Runtime's packages. They share one folder, so more than one is trouble."""
    names = ("onnxruntime", "onnxruntime-gpu")
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def _run_a_kernel(backend: str, providers: Sequence[Any]) -> None:
    g = Builder()
    x = g.input("x", "float32", [1])
    model = g.model(y=elementwise_mul(x, x)).SerializeToString()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    libraries.register(options, backend)
    try:
        session = ort.InferenceSession(model, options, with_defaults(providers), enable_fallback=0)
        session.run(None, {"x": np.ones(1, np.float32)})
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if "no kernel image" in str(error):
            raise BackendError(f"The cuda library was built for other GPUs. {libraries.REBUILD['cuda']}") from None
        raise BackendError(f"A test kernel failed: {error}") from None
    if backend == "cuda" and CUDA not in session.get_providers():
        raise BackendError(
            "ONNX Runtime could not load CUDA's libraries. Run: pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )


def gpu_count() -> int | None:
    """None if there is no driver."""
    try:
        driver, count = driver_library(), ctypes.c_int()
    except OSError:
        return None
    return 0 if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def _check_driver(device: int) -> None:
    count, version = gpu_count(), ctypes.c_int()
    if count is None:
        raise BackendError("No NVIDIA driver was found. It needs an NVIDIA GPU with driver 580 or newer.")
    if not 0 <= device < count:
        found = f"no GPU {device}, only {count} counted from 0" if count else "no GPU"
        raise BackendError(f"The NVIDIA driver sees {found}. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    driver_library().cuDriverGetVersion(ctypes.byref(version))
    if version.value < _OLDEST_DRIVER:
        raise BackendError(f"The NVIDIA driver stops at CUDA {version.value // 1000}. Install driver 580 or newer.")


def _probe_cuda(device: int) -> None:
    _check_driver(device)
    if CUDA not in ort.get_available_providers():
        raise BackendError(
            "This ONNX Runtime has no CUDA provider. "
            "Run: pip uninstall onnxruntime onnxruntime-gpu && pip install 'onnxruntime-gpu[cuda,cudnn]'"
        )
    with contextlib.redirect_stdout(io.StringIO()):  # it prints about libraries that we do not need
        ort.preload_dlls()
    _run_a_kernel("cuda", [(CUDA, {"device_id": device}), CPU])


def _probe_python() -> None:
    if importlib.util.find_spec("onnxruntime_extensions") is None:
        raise BackendError(
            "onnxruntime-extensions is not installed; it may have no wheel for this Python. "
            "Run: pip install onnxruntime-extensions"
        )
