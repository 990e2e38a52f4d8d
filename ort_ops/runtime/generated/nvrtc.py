"""Compiles CUDA source with NVRTC, which `onnxruntime-gpu[cuda]` installs."""

import ctypes
import fnmatch
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from typing import Any

from ort_ops.errors import BackendError

_FILE, _BUILTINS = "libnvrtc.so.13", "libnvrtc-builtins.so.13*"
# A product fused into a sum in one kernel and not in another would make a recomputed value differ from the first.
OPTIONS = ("--std=c++17", "--fmad=false")


@cache
def library() -> ctypes.CDLL:
    wheels = metadata.distributions(name="nvidia-cuda-nvrtc")
    installed = {path.name: str(path.locate()) for wheel in wheels for path in wheel.files or ()}
    try:
        for name in fnmatch.filter(installed, _BUILTINS):  # which NVRTC looks for by name, and not beside itself
            ctypes.CDLL(installed[name])
        return ctypes.CDLL(installed.get(_FILE, _FILE))
    except OSError:
        raise BackendError(f"{_FILE} is missing. Run: pip install 'onnxruntime-gpu[cuda,cudnn]'") from None


def version() -> tuple[int, int]:
    major, minor = c_int(), c_int()
    library().nvrtcVersion(byref(major), byref(minor))
    return major.value, minor.value


def _fetched(program: c_void_p, size_of: Callable[..., Any], get: Callable[..., Any]) -> bytes:
    size = c_size_t()
    size_of(program, byref(size))
    get(program, data := ctypes.create_string_buffer(size.value))
    return data.raw


def compile_source(source: str, generation: int) -> bytes:
    """Machine code for a generation such as 90. Other threads run meanwhile."""
    nvrtc, program = library(), c_void_p()
    options = [each.encode() for each in (f"--gpu-architecture=sm_{generation}", *OPTIONS)]
    nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"region.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*options)):
            log = _fetched(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
            raise BackendError(f"NVRTC could not compile a kernel. Upgrade nvidia-cuda-nvrtc, or report this.\n{log}")
        return _fetched(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
