"""Has the cpu back end plan regions as for a GPU, and run their CUDA source compiled for the host."""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from ort_ops.regions.cuda.source import NAME, prelude
from ort_ops.runtime.generated import definitions

_HEADER = Path(__file__).with_name("emulated_cuda.h").read_text()
# A vector that is not aligned would be a fault on a GPU, so it is one here.
_FLAGS = "-std=c++17 -shared -fPIC -w -fwrapv -ffp-contract=off -fsanitize=alignment -fsanitize-undefined-trap-on-error"
_libraries = []


def compile_for_the_host(sources):
    sources, parts = list(dict.fromkeys(sources)), [_HEADER, prelude()]
    for number, source in enumerate(sources):
        waits = int("fold_lanes<" in source and "fold_lanes<1," not in source)
        parts += [
            source.replace(f" {NAME}(", f" kernel{number}("),
            f'extern "C" void launch{number}(int64_t b, int64_t t, void** p) {{ emulate(kernel{number}, {waits}, b, t, p); }}',
        ]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kernels{len(_libraries)}.so"
        subprocess.run(
            ["c++", *_FLAGS.split(), "-xc++", "-", "-o", path], input="\n".join(parts), text=True, check=True
        )
        _libraries.append(library := ctypes.CDLL(path))
    return {source: ctypes.cast(library[f"launch{n}"], ctypes.c_void_p).value for n, source in enumerate(sources)}


@contextmanager
def emulated_gpu():
    """For the Trainers that are made meanwhile."""
    with mock.patch.object(
        definitions, "ON_THE_CPU", definitions.Generator(definitions.CUDA_ABILITIES, compile_for_the_host)
    ):
        yield
