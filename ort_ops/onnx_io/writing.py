"""Writes files so that nothing is lost: never half a file, and never over an input or another model's weights."""

import errno
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir

from ort_ops.errors import InputError
from ort_ops.onnx_io import files


def files_of(source: files.ModelSource, model: onnx_ir.Model) -> list[str]:
    """The files that a model was read from."""
    own = [source] if isinstance(source, str | os.PathLike) else []
    return [str(Path(path).absolute()) for path in (*own, *files.data_files(model))]


def overwritten(path: files.Destination, inputs: Iterable[files.Destination]) -> str | None:
    """The input that a model written to `path` would replace, under whatever name."""
    written = [each for each in (Path(path), Path(f"{path}.data")) if each.exists()]
    return next((str(each) for each in inputs if Path(each).exists() and any(p.samefile(each) for p in written)), None)


def check_destination(path: files.Destination, inputs: Iterable[files.Destination], remedy: str = "") -> None:
    """Refuse a path that cannot be written, or that would replace one of `inputs` or a neighbouring model's weights."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"A path is needed, but this is a {type(path).__name__}.")
    target = Path(path)
    folder = target.absolute().parent
    with reporting(target):
        if target.is_dir():
            raise InputError(f"Cannot write '{path}': it is a folder. Name a file.")
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            cause = os.strerror(errno.EACCES if folder.is_dir() else errno.ENOENT)
            raise InputError(f"Cannot write '{path}': the folder '{folder}' is missing or read-only ({cause}).")
        _spare_neighbours(target)
        if (clash := overwritten(path, inputs)) is not None:
            raise InputError(f"Writing '{path}' would overwrite the input '{clash}'. Choose another name{remedy}.")


def _spare_neighbours(target: Path) -> None:
    """A model that was renamed or copied still names the data file of the original."""
    for data in (target, Path(f"{target}.data")):
        for model in target.parent.glob("*.onnx") if data.suffix != ".onnx" and data.is_file() else ():
            if model.is_file() and model.resolve() != target.resolve() and files.names_data_file(model, data):
                raise InputError(
                    f"Writing '{target}' would overwrite '{data}', which holds the weights of '{model}'. "
                    "Choose another name."
                )


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    with suppress(PermissionError):  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror or error}. Check the folder and its space.") from None


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replace a file in one step."""
    staged = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    with reporting(path):
        try:
            staged.write_bytes(content)
            sync(staged)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)
        sync(path.parent)
