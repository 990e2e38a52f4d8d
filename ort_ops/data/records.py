"""Cuts a text file into rows of cells."""

import csv
import re
from collections.abc import Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ort_ops import limits
from ort_ops.errors import InputError

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_BLOCK_BYTES, _SAMPLE_BLOCKS = 4096, 64
# chardet would take a short file with a DOS end mark or an escape code for binary.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\x1a\x1b\x1c\x1d\x1e\x1f", b" " * 6)
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
_END = "\x1a"  # follows the last line, so that a quote that swallows the rest of the file shows


class Record(NamedTuple):
    line: int  # the number of its first
    cells: list[str]
    source: list[str]  # its lines as they are written; several if a quoted cell has line breaks


def filled(cells: list[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


def cells_alone(line: str, delimiter: str) -> list[str]:
    """The cells of one line, where a quote that stands alone or is not closed is an ordinary character."""
    mark = re.escape(delimiter)
    cell = rf' *+("|"(?:[^"]|"")*+"|[^{mark}]*+){mark}'
    text = line.rstrip(" \r\n") + delimiter
    return [found.strip('"') for found in re.findall(cell, text)]


def encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
        # The first accent may come after a million rows.
        sample = next(blocks, b"") + b"".join(islice((each for each in blocks if not each.isascii()), _SAMPLE_BLOCKS))
    if sample.isascii() and b"\0" not in sample:
        return "utf-8"  # most files, which are spared the 24 MB of chardet's tables
    import chardet

    found = chardet.detect(
        sample.translate(_CONTROLS_AS_SPACES),
        max_bytes=_BLOCK_BYTES * _SAMPLE_BLOCKS,  # less than a full sample, so that it expects a cut character
        include_encodings=_ENCODINGS,
        compat_names=False,
    )
    if found["encoding"] is None:
        raise InputError("is not text. Data files are .npz, CSV or Parquet.")
    return found["encoding"]


class TextFile:
    def __init__(self, path: Path) -> None:
        self._path, self._encoding = path, encoding_of(path)

    def lines(self) -> Iterator[str]:
        """A stray byte becomes a surrogate, which is an error only in a cell that is used."""
        with self._path.open(encoding=self._encoding, errors="surrogateescape", newline="") as file:
            try:
                for number, line in enumerate(iter(partial(file.readline, limits.LONGEST_ROW + 1), ""), 1):
                    if len(line) > limits.LONGEST_ROW:
                        raise _too_long(number)
                    yield line if line.isascii() and "\x1a" not in line else line.translate(_INVISIBLE)
            except UnicodeError as error:
                raise InputError(f"is not {self._encoding} text ({error}). Save it as UTF-8.") from None

    def records(self, delimiter: str) -> Iterator[Record]:
        """Those that are not blank. A line of just "" is how a missing value is written in a single column."""
        source: list[str] = []
        start = 1

        def noted() -> Iterator[str]:
            length = 0
            for line in self.lines():
                length = len(line) + (length if source else 0)
                if length > limits.LONGEST_ROW:
                    raise _too_long(start)
                source.append(line)
                yield line

        reader = csv.reader(chain(noted(), [_END]), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if cells and cells[-1].endswith(_END):
                    if cells != [_END]:
                        raise csv.Error("the file ends inside a cell")
                    return
                if any(map(str.strip, cells)) or (cells == [""] and '"' in source[0]):
                    yield Record(start, cells, source)
                start, source = reader.line_num + 1, []
        except csv.Error as error:
            raise InputError(f"cannot be read from line {start} on: {error}. Is a quote left open?") from None


def _too_long(line: int) -> InputError:
    return InputError(
        f"has a row of more than {limits.LONGEST_ROW:,} characters on line {line}, which is the limit. "
        "Check its line ends and quotes, or save it as .npz or Parquet."
    )
