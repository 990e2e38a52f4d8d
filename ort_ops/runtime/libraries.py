"""Finds the native libraries and registers them with ONNX Runtime."""

from importlib import metadata
from pathlib import Path

import onnxruntime as ort

from ort_ops.errors import BackendError

NATIVE = ("cuda", "cpu")
OLDEST_RUNTIME = "1.23"
_REGISTERED = "ort_ops.library"  # session setting that records what was registered
REBUILD = {
    "cpu": "Install a C++17 compiler, then reinstall ort-ops.",
    "cuda": "Reinstall ort-ops on this machine with `pip install --no-cache-dir --force-reinstall --no-deps`, which "
    "builds for its GPU. That takes Linux and a C++17 compiler; on x86-64 the build fetches nvcc itself.",
}


def runtime_version() -> tuple[int, ...]:
    return tuple(map(int, ort.__version__.split(".")[:2]))


def check_runtime() -> None:
    if runtime_version() < tuple(map(int, OLDEST_RUNTIME.split("."))):
        raise BackendError(
            f"ort-ops needs ONNX Runtime {OLDEST_RUNTIME} or newer, but this is {ort.__version__}. Upgrade it."
        )


def _folders() -> list[Path]:
    folders = [Path(__file__).parent.parent / "lib"]
    # In a source checkout the package shadows the installed one, which holds the libraries.
    folders += [Path(str(found.locate_file("ort_ops/lib"))) for found in metadata.distributions(name="ort-ops")]
    return folders


def library_path(backend: str = "cpu") -> str:
    """The file of the "cpu" library, or of the "cuda" one, which holds the CPU kernels too."""
    if backend not in NATIVE:
        raise BackendError(f"There is no library for the back end {backend!r}. Choose 'cpu' or 'cuda'.")
    reason = ""
    for folder in _folders():
        for path in folder.glob(f"*ort_ops_{backend}.*"):
            return str(path)
        if (note := folder / f"{backend}.missing.txt").exists():
            reason = f" {note.read_text().strip()}"
    raise BackendError(f"The {backend} library was not built.{reason} {REBUILD[backend]}")


def register(session_options: ort.SessionOptions, backend: str = "cpu") -> None:
    """Add our "cpu" or "cuda" kernels to session options of your own. A second call does nothing."""
    check_runtime()
    register_file(session_options, library_path(backend))


def register_file(session_options: ort.SessionOptions, path: str) -> None:
    try:
        registered = session_options.get_session_config_entry(_REGISTERED)
    except RuntimeError:
        registered = None
    if registered == path:
        return
    if registered is not None:
        raise BackendError(
            f"These session options already hold {Path(registered).name}, and one session takes only one back end. "
            "Make new SessionOptions."
        )
    try:
        session_options.register_custom_ops_library(path)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        raise BackendError(f"ONNX Runtime could not load {path}: {error} Reinstall ort-ops.") from None
    session_options.add_session_config_entry(_REGISTERED, path)
