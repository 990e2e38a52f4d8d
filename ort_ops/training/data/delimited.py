"""Reads CSV files as people save them, a chunk of rows at a time."""

import codecs
import csv
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np

from ort_ops.errors import InputError
from ort_ops.training.data import numerals
from ort_ops.training.labels import folded

_DELIMITERS = ("\t", ";", "|", ",", " ")  # where several fit, a comma is more likely part of a number
_SAMPLE_ROWS, _CHUNK_CELLS = 100, 2**16
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\x1a"))
_END = "\x1a"  # follows the last line, so that a quote that swallows the rest of the file shows
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
_PANDAS_INDEX = re.compile(r"|Unnamed: 0")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
Row = tuple[int, list[str]]  # with its line number


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
        for mark, name in _BYTE_ORDER_MARKS.items():
            if start.startswith(mark):
                return name
        for name, zeros in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
            if zeros.count(0) > len(zeros) / 2:
                return name
        if 0 in start:
            raise InputError("is not text. Data files are .npz, CSV or Parquet.")
        file.seek(0)
        try:
            for _ in codecs.iterdecode(iter(lambda: file.read(2**20), b""), "utf-8"):
                pass
        except UnicodeDecodeError:
            return "cp1252"  # what Excel writes in Western languages
    return "utf-8"


def _is_number(cell: str) -> bool:
    return any(numerals.parse(cell, mark) is not None for mark in ".,")


def _filled(cells: Sequence[str]) -> int:
    """The number of cells, less the empty ones at the end."""
    count = len(cells)
    while count and not cells[count - 1].strip():
        count -= 1
    return count


class DelimitedTable:
    """`landmarks` are names that the header is likely to hold, which tell it from a title."""

    def __init__(self, path: Path, landmarks: Sequence[str], decimal: str | None) -> None:
        self._path, self._encoding, self._decimal = path, _encoding(path), decimal
        self._delimiter = self._find_delimiter()
        self._header_line, header = self._find_header({folded(name) for name in landmarks})
        self._header = [name.strip() for name in header[: _filled(header)]]
        self._positions: dict[str, int] = {}
        self.names: list[str] = []
        sample = list(islice(self._data_rows(), _SAMPLE_ROWS))
        for index, name in enumerate(self._header):
            is_spacer = not name and not any(cells[index].strip() for _, cells in sample)
            if not is_spacer and not (index == 0 and _PANDAS_INDEX.fullmatch(name)):
                self.names.append(name or f"column {index + 1}")
                self._positions[self.names[-1]] = index

    def _lines(self) -> Iterator[str]:
        with self._path.open(encoding=self._encoding, newline="") as file:
            try:
                for line in file:
                    yield line if line.isascii() and "\x1a" not in line else line.translate(_INVISIBLE)
            except UnicodeError as error:
                raise InputError(f"is not {self._encoding} text ({error}). Save it as UTF-8.") from None

    def _rows(self, delimiter: str) -> Iterator[Row]:
        reader, line = csv.reader(chain(self._lines(), [_END]), delimiter=delimiter, skipinitialspace=True), 1
        try:
            for cells in reader:
                if cells and cells[-1].endswith(_END):
                    if cells != [_END]:
                        raise csv.Error("the file ends inside a cell")
                    return
                if any(map(str.strip, cells)):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"cannot be read from line {line} on: {error}. Is a quote left open?") from None

    def _find_delimiter(self) -> str:
        if hint := _EXCEL_HINT.fullmatch(next(self._lines(), "")):
            return hint[1]

        def fit(delimiter: str) -> int:
            """How many rows agree on a width of several cells."""
            with suppress(InputError):
                widths = Counter(len(cells) for _, cells in islice(self._rows(delimiter), _SAMPLE_ROWS))
                return max((count for width, count in widths.items() if width > 1), default=0)
            return 0

        fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
        best = max(fits.values())
        return next(delimiter for delimiter, count in fits.items() if count * 2 > best) if best else ","

    def _find_header(self, landmarks: set[str]) -> Row:
        """The last row of names before the numbers start."""
        sample = list(islice(self._rows(self._delimiter), _SAMPLE_ROWS))
        if not sample:
            raise InputError("is empty.")
        usual = Counter(_filled(cells) for _, cells in reversed(sample)).most_common(1)[0][0]
        wide = [row for row in sample if _filled(row[1]) > 1 or usual == 1]
        marked = [row for row in wide if not landmarks.isdisjoint(folded(cell.lstrip("# ")) for cell in row[1])]
        full = [row for row in wide if _filled(row[1]) >= usual]
        line, cells = next((row for row in marked if row in full), (marked or full)[0])
        numbers = [cell for cell in cells if _is_number(cell)]
        is_counted = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))  # pandas' default names
        if not marked and len(numbers) * 2 >= usual and not is_counted:
            raise InputError(f"has numbers on line {line}, but needs the columns' names there. Add a header row.")
        return line, [cells[0].removeprefix("# "), *cells[1:]]  # as numpy.savetxt writes it

    def _data_rows(self) -> Iterator[Row]:
        width = len(self._header)
        for line, cells in self._rows(self._delimiter):
            if line <= self._header_line:
                continue
            if len(cells) != width and (len(cells) < width or _filled(cells) > width):
                if cells[0].startswith("#"):
                    continue
                hint = " Decimal commas need quotes, or semicolons between the cells." if len(cells) > width else ""
                raise InputError(
                    f"has {len(cells)} cell{'s' * (len(cells) != 1)} on line {line}, starting {cells[0][:40]!r}, "
                    f"but its header on line {self._header_line} has {width}. Fix or remove that line."
                    + (hint if self._delimiter == "," else "")
                )
            if cells[0].strip() != self._header[0] or [cell.strip() for cell in cells[:width]] != self._header:
                yield line, cells  # files that were joined repeat their header

    def _find_decimal(self, positions: Sequence[int]) -> str:
        doubt = None
        for line, cells in self._data_rows():
            if set(".,").isdisjoint("".join(cells)):
                continue
            for position in positions:
                marks = numerals.decimal_marks(cell := cells[position])
                if len(marks) == 1:
                    return marks
                if marks and ("," in cell or self._delimiter == ";"):
                    doubt = doubt or (line, cell.strip())
        if doubt:
            raise InputError(
                f"has {doubt[1]!r} on line {doubt[0]}, and nothing that tells decimals from thousands. "
                "Give the decimal mark with --decimal, or ort_ops.DataFile(path, decimal=...)."
            )
        return "."

    def chunks(
        self, columns: Sequence[str], may_be_text: str | None, depths: Mapping[str, int]
    ) -> Iterator[dict[str, np.ndarray]]:
        for name in depths:
            raise InputError(f"is a CSV, so its column {name!r} cannot feed a ragged input. Use Parquet or .npz.")
        positions = {name: self._positions[name] for name in columns}
        decimal = self._decimal or self._find_decimal(list(positions.values()))
        rows, text_column = self._data_rows(), None
        first = next(self._data_rows(), None)
        if first is not None and may_be_text is not None and not _is_number(first[1][positions[may_be_text]]):
            text_column = may_be_text
        while chunk := list(islice(rows, max(1, _CHUNK_CELLS // len(self._header)))):
            lines, by_column = [line for line, _ in chunk], list(zip(*(cells for _, cells in chunk), strict=False))
            yield {
                name: _labels(by_column[index], lines, name)
                if name == text_column
                else _numbers(by_column[index], lines, name, decimal)
                for name, index in positions.items()
            }


def _missing(name: str, line: int, cell: str) -> InputError:
    found = f"{cell.strip()!r}" if cell.strip() else "nothing"
    return InputError(f"has {found} in column {name!r} on line {line}. Fill the value in, or remove the line.")


def _labels(cells: Sequence[str], lines: Sequence[int], name: str) -> np.ndarray:
    for cell in dict.fromkeys(cells):
        if folded(cell) in _MISSING:
            raise _missing(name, lines[cells.index(cell)], cell)
        if _is_number(cell) and folded(cell) not in ("true", "false"):
            raise InputError(
                f"has text labels in column {name!r}, but the number {cell!r} on line {lines[cells.index(cell)]}. "
                "Use only text, or only numbers."
            )
    return np.array([sys.intern(cell.strip()) for cell in cells], object)


def _numbers(cells: Sequence[str], lines: Sequence[int], name: str, decimal: str) -> np.ndarray:
    joined = "".join(cells)
    if "_" not in joined and (decimal == "." or "." not in joined):  # most files need no grammar
        with suppress(ValueError):
            plain = np.array(cells if decimal == "." else [cell.replace(",", ".") for cell in cells], np.float64)
            if np.isfinite(plain).all():
                return plain
    numbers = [numerals.parse(cell, decimal) for cell in cells]
    if None not in numbers:
        return np.array(numbers, np.float64)
    line, cell = lines[numbers.index(None)], cells[numbers.index(None)]
    if folded(cell) in _MISSING:
        raise _missing(name, line, cell)
    remedy = "Correct it, or leave the column out with --ignore."
    if _is_number(cell):
        remedy = f"The decimal mark is {decimal!r} elsewhere in the file; use one throughout."
    raise InputError(f"has {cell.strip()!r} in column {name!r} on line {line}, but needs a number. {remedy}")
