"""Turns generated source into functions on a GPU. Each is compiled once, and stays loaded."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

from ort_ops.regions.cuda.source import NAME, prelude
from ort_ops.runtime.cuda_driver import Gpu, created
from ort_ops.runtime.generated import nvrtc
from ort_ops.runtime.generated.disk_cache import DiskCache

_LOADED: dict[tuple[int, str], int] = {}  # by device and source


def name_of(source: str) -> str:
    """What a profiler calls the kernel."""
    return f"{NAME}_{sha256(source.encode()).hexdigest()[:8]}"


def machine_code(sources: Iterable[str], generation: int) -> dict[str, bytes]:
    cache, setting = DiskCache(), repr((nvrtc.version(), nvrtc.OPTIONS, generation, prelude()))
    keys = {source: sha256((setting + source).encode()).hexdigest() for source in sources}
    found = {source: code for source, key in keys.items() if (code := cache.read(key)) is not None}

    def compiled(source: str) -> bytes:
        code = nvrtc.compile_source(f"#define {NAME} {name_of(source)}\n{prelude()}{source}", generation)
        cache.write(keys[source], code)
        return code

    if missing := sorted(keys.keys() - found.keys(), key=len, reverse=True):
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            found.update(zip(missing, threads.map(compiled, missing), strict=True))
        cache.prune()
    return found


def functions(gpu: Gpu, sources: Iterable[str]) -> dict[str, int]:
    sources = set(sources)
    codes = machine_code([source for source in sources if (gpu.index, source) not in _LOADED], gpu.generation)
    gpu.enter()
    with gpu.turn:
        for source, code in codes.items():
            function = created("cuModuleGetFunction", created("cuModuleLoadData", code), name_of(source).encode())
            _LOADED[gpu.index, source] = function.value or 0
    return {source: _LOADED[gpu.index, source] for source in sources}
