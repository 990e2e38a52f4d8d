"""Reads CSV files as people save them, a chunk of rows at a time."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from ort_ops.data import cells as reading
from ort_ops.data import numerals
from ort_ops.data.labels import Classes, folded
from ort_ops.data.records import Record, TextFile, filled
from ort_ops.data.screening import Screen
from ort_ops.data.totals import Totals
from ort_ops.errors import InputError

_DELIMITERS = ("\t", ";", "|", ",", " ")  # where several fit, a comma is more likely part of a number
_SAMPLE_ROWS, _CHUNK_CELLS = 100, 2**16
_PANDAS_INDEX = re.compile(r"|Unnamed: 0")
_EXCEL_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)


class DelimitedTable:
    """`landmarks` are names that the header is likely to hold, which tell it from a title."""

    def __init__(
        self, path: Path, landmarks: Sequence[str], decimal: str | None, comments: bool | None, classes: Classes | None
    ) -> None:
        self._path, self._file = path, TextFile(path)
        self._decimal, self._comments, self._classes = decimal, comments, classes
        self._delimiter = self._find_delimiter()
        self._header = self._find_header({folded(name) for name in landmarks})
        self._positions: dict[str, int] = {}
        self.names: list[str] = []
        sample = [row.cells for row in self._sample(self._delimiter) if row.line > self._header.line]
        for index, name in enumerate(self._header.cells):
            is_spacer = not name and not any(
                cells[index].strip() for cells in sample if len(cells) >= len(self._header.cells)
            )
            if not is_spacer and not (index == 0 and _PANDAS_INDEX.fullmatch(name)):
                self.names.append(name or f"column {index + 1}")
                self._positions[self.names[-1]] = index

    def _warn(self, warning: str) -> None:
        warnings.warn(f"'{self._path}' {warning}", stacklevel=2)

    def _sample(self, delimiter: str) -> list[Record]:
        return list(islice((row for row in self._file.records(delimiter) if filled(row.cells)), _SAMPLE_ROWS))

    def _find_delimiter(self) -> str:
        if hint := _EXCEL_HINT.fullmatch(next(self._file.lines(), "")):
            return hint[1]

        def fit(delimiter: str) -> int:
            """How many rows agree on a width of several cells."""
            with suppress(InputError):
                widths = Counter(len(row.cells) for row in self._sample(delimiter))
                return max((count for width, count in widths.items() if width > 1), default=0)
            return 0

        fits = {delimiter: fit(delimiter) for delimiter in _DELIMITERS}
        best = max(fits.values())
        return next(delimiter for delimiter, count in fits.items() if count * 2 > best) if best else ","

    def _find_header(self, landmarks: set[str]) -> Record:
        """The first row of the usual width that has a landmark."""
        if not (sample := self._sample(self._delimiter)):
            raise InputError("is empty.")
        usual = Counter(filled(row.cells) for row in reversed(sample)).most_common(1)[0][0]
        wide = [row for row in sample if filled(row.cells) > 1 or usual == 1]
        marked = [row for row in wide if not landmarks.isdisjoint(folded(cell.lstrip("# ")) for cell in row.cells)]
        full = [row for row in wide if filled(row.cells) >= usual]
        line, cells, source = next((row for row in marked if row in full), (marked or full)[0])
        numbers = [cell for cell in cells if reading.is_number(cell)]
        is_counted = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))  # pandas' default names
        if not marked and len(numbers) * 2 >= usual and not is_counted:
            raise InputError(f"has numbers on line {line}, but needs the columns' names there. Add a header row.")
        if len(numbers) == filled(cells) and not (marked and is_counted):
            self._warn(
                f"has only numbers on line {line}, which is read as its header. If that is data, add a header row."
            )
        if cells[0] == "#" and self._delimiter == " " and filled(cells) > usual:  # both as numpy.savetxt writes it
            cells = cells[1:]
        cells = [cells[0].removeprefix("# "), *cells[1:]]
        return Record(line, [name.strip() for name in cells[: filled(cells)]], source)

    def _find_decimal(self, rows: Callable[[], Iterator[Record]], used: Sequence[int], numeric: set[int]) -> str:
        # Only where commas part the cells does a point in 250.000 need no proof.
        trusts_points, ambiguous = self._delimiter == "," and len(self._header.cells) > 1, None
        for line, cells, _ in rows():
            if set(".,").isdisjoint("".join(cells)):
                continue
            for position in used:
                marks = numerals.decimal_marks(cell := cells[position])
                if len(marks) == 1:
                    return marks
                if marks and position in numeric and ("," in cell or not trusts_points):
                    ambiguous = (
                        ambiguous if ambiguous and ("," in ambiguous[1] or "," not in cell) else (line, cell.strip())
                    )
        if ambiguous is None:
            return "."
        # A column that is left out may hold anything, such as 1.2 for a chapter, so it can only confirm a point.
        if self._delimiter != ";" and "," not in ambiguous[1]:
            shown = {numerals.decimal_marks(cell) for row in rows() for cell in row.cells}
            if "." in shown and "," not in shown:
                return "."
        raise InputError(
            f"has {ambiguous[1]!r} on line {ambiguous[0]}, and nothing that tells decimals from thousands. "
            "Give the decimal mark with --decimal, or ort_ops.DataFile(path, decimal=...)."
        )

    def chunks(
        self, columns: Sequence[str], may_be_text: str | None, depths: Mapping[str, int]
    ) -> Iterator[dict[str, np.ndarray]]:
        for name in depths:
            raise InputError(f"is a CSV, so its column {name!r} cannot feed a ragged input. Use Parquet or .npz.")
        positions = {name: self._positions[name] for name in columns}
        label = None if may_be_text is None else positions[may_be_text]
        names = self._classes.names if self._classes else ()
        features = [position for position in positions.values() if position != label]
        screen = Screen(self._header, self._delimiter, features, self._comments, names if label == 0 else ())

        def rows() -> Iterator[Record]:
            return screen.rows(self._file.records(self._delimiter))

        is_text = label is not None and reading.are_labels((row.cells[label] for row in rows()), self._classes)
        numeric = set(features if is_text else positions.values())
        decimal = self._decimal or self._find_decimal(rows, sorted(positions.values()), numeric)
        remaining, totals, width = rows(), Totals(names), len(self._header.cells)
        while chunk := list(islice(remaining, max(1, _CHUNK_CELLS // width))):
            lines, by_column = [row.line for row in chunk], list(zip(*(row.cells for row in chunk), strict=False))
            arrays = {
                name: reading.numbers(by_column[index], lines, name, decimal, index == label)
                if index in numeric
                else reading.labels(by_column[index], lines, name, self._classes)
                for name, index in positions.items()
            }
            totals.add(
                lines,
                [arrays[name] for name, index in positions.items() if index != label],
                [by_column[index] for index in range(width) if index not in numeric],
            )
            del chunk, by_column  # before the next is read
            yield arrays
        for warning in (*screen.warnings.values(), *totals.warnings()):
            self._warn(warning)
