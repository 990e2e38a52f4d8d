"""Reads a data file of any kind, told by its contents."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import numpy as np

from ort_ops.data import npz, table
from ort_ops.data.batches import Inputs
from ort_ops.data.delimited import DelimitedTable
from ort_ops.data.labels import Classes
from ort_ops.data.parquet import ParquetTable
from ort_ops.data.spool import DiskArray
from ort_ops.errors import InputError

_REFUSED = {
    b"\x93NUMPY": "holds one array without a name. Save the inputs and the target together with numpy.savez.",
    b"\x80\x02": "is a pickle, which could run any code. Save it with numpy.savez, or as CSV or Parquet.",
    b"\xd0\xcf\x11\xe0": "is a spreadsheet. Save it as CSV.",
    b"\x1f\x8b": "is compressed. Unpack it first.",
    b"version https://git-lfs": "is a Git LFS pointer, not the data it stands for. Run `git lfs pull`.",
}
_REFUSED |= {bytes([0x80, protocol]): _REFUSED[b"\x80\x02"] for protocol in (3, 4, 5)}


@dataclass(frozen=True)
class DataFile:
    """An .npz, CSV or Parquet file, with how to read it.

    `target` names the column or columns of the target; for several targets it is a dict by input name.
    `ignore` names columns to leave out. `decimal` is "." or ",", for a CSV that does not make it clear.
    `comments` says whether a CSV's lines that start with # are comments, where they might be data.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    target: str | Sequence[str] | Mapping[str, str | Sequence[str]] | None = None
    ignore: str | Sequence[str] = ()
    decimal: str | None = None
    comments: bool | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"decimal is {self.decimal!r}, but must be '.' or ','.")
        if not isinstance(self.comments, bool | None):
            raise InputError(f"comments is {self.comments!r}, but must be True or False.")


def _names(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(map(str, given))


def _chosen_columns(file: DataFile, inputs: Inputs) -> dict[str, list[str]]:
    if isinstance(file.target, Mapping):
        for name in file.target:
            if name not in inputs.entries:
                raise InputError(f"`target` has the key {name!r}, but the inputs are {', '.join(inputs.entries)}.")
        return {name: _names(columns) for name, columns in file.target.items()}
    if not file.target:
        return {}
    if not inputs.targets:
        raise InputError(f"`target` is {file.target!r}, but this loss takes no target.")
    return {inputs.targets[0].name: _names(file.target)}


def read(
    file: DataFile, inputs: Inputs, known_columns: list[str] | None, classes: Classes | None
) -> tuple[dict[str, np.ndarray | DiskArray], list[str] | None]:
    """An array for each input, and for a table the columns that were joined into one input."""
    path, chosen, ignored = Path(file.path), _chosen_columns(file, inputs), _names(file.ignore)
    if path.is_dir():
        raise InputError(
            f"'{path}' is a folder. For images in a subfolder for each class, pass ort_ops.ImageFolder(path)."
        )
    try:
        with path.open("rb") as opened:
            start = opened.read(32)
            if not opened.seekable():
                raise InputError("is a pipe, but must be read more than once. Save it to a file.")
        for magic, reason in _REFUSED.items():
            if start.startswith(magic):
                raise InputError(reason)
        if start.startswith((b"PK\x03\x04", b"PK\x05\x06")) or path.suffix.lower() == ".npz":
            return npz.read(path, chosen, ignored), None
        if start.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
            return table.read(ParquetTable(path), inputs, chosen, ignored, known_columns)
        if path.suffix.lower() in (".jsonl", ".ndjson") and start.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
            raise InputError("is JSON Lines, which is read as text for the losses next_token, dpo and contrastive.")
        landmarks = [*(name for names in chosen.values() for name in names), *inputs.entries]
        delimited = DelimitedTable(path, landmarks, file.decimal, file.comments, classes)
        return table.read(delimited, inputs, chosen, ignored, known_columns)
    except OSError as error:
        raise InputError(f"Cannot read the data '{path}': {error.strerror or error}. Check the path.") from None
    except InputError as error:  # each reader's message goes on from the file's name
        raise InputError(f"'{path}' {error}") from None
