"""Decides which lines of a CSV are data, so that no row is dropped or added without a word."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ort_ops.data.cells import is_missing, is_number
from ort_ops.data.records import Record, cells_alone, filled
from ort_ops.errors import InputError

_HASHES = re.compile(r"[#\s]*")


def _hashes(text: str) -> int:
    """How many a text starts with."""
    return _HASHES.match(text)[0].count("#") if "#" in text else 0  # type: ignore[index]


@dataclass
class Screen:
    """`warnings` collects a sentence for each kind of line that was left out but may be data."""

    header: Record
    delimiter: str
    numeric: Sequence[int]  # the positions that must hold numbers
    comments: bool | None
    names: Sequence[str] = ()  # labels that the first column may hold
    warnings: dict[str, str] = field(default_factory=dict)
    _usual_hashes: int | None = None  # the first row's, as a column of colours has one in each
    _first: tuple[int, str] = (0, "")  # that row's line and first cell

    def rows(self, records: Iterable[Record]) -> Iterator[Record]:
        names, last_line, self._usual_hashes = self.header.cells, self.header.line, None
        for record in records:
            line, cells, source = record
            if len(source) > 1:
                self._check_quotes(record)
            if line <= self.header.line:
                if line < self.header.line and self._is_row(cells) and not (self.comments and _hashes(cells[0])):
                    self._warn("above", f"line {line}, which looks like data but is above the header")
                continue
            if len(names) == 1 and line > last_line + 1:
                self._warn("blank", f"the blank line {last_line + 1}, which may be a missing value")
            last_line = line
            if cells == [""] and len(names) > 1:
                continue
            if cells[0].strip() == names[0] and [cell.strip() for cell in cells[: filled(cells)]] == names:
                if self._is_row(cells):
                    raise InputError(
                        f"has its header's numbers again on line {line}, where they may be data. Remove the line if "
                        "they are not, or else give the columns other names."
                    )
                continue  # files that were joined repeat their header
            if ("#" in cells[0] or self._usual_hashes != 0) and self._is_comment(record):
                continue
            if len(cells) != len(names) or self.delimiter == " ":
                self._check_width(record)
            yield record

    def _warn(self, kind: str, what: str, remedy: str = "") -> None:
        self.warnings.setdefault(kind, f"is read without {what}, and any others like it.{remedy}")

    def _fits(self, cells: list[str]) -> bool:
        return filled(cells) <= len(self.header.cells) <= len(cells)

    def _is_row(self, cells: list[str]) -> bool:
        used = [cells[position] for position in self.numeric] if self._fits(cells) else []
        return any(map(is_number, used)) and all(is_number(cell) or is_missing(cell) for cell in used)

    def _check_width(self, record: Record) -> None:
        (line, cells, source), width = record, len(self.header.cells)
        if self.delimiter == " " and "  " in source[0].strip():  # in aligned columns, any cell may be the empty one
            cells = cells[: filled(cells)]
        if not self._fits(cells):
            hint = " Decimal commas need quotes, or semicolons between the cells." if len(cells) > width else ""
            raise InputError(
                f"has {len(cells)} cell{'s' * (len(cells) != 1)} on line {line}, starting {cells[0][:40]!r}, "
                f"but its header on line {self.header.line} has {width}. Fix or remove that line."
                + (hint if self.delimiter == "," else "")
            )

    def _check_quotes(self, record: Record) -> None:
        """Of the lines of a real cell with line breaks, at most one looks like a whole row."""
        first, *others = (self._is_row(cells_alone(line, self.delimiter)) for line in record.source)
        if (first or _hashes(record.source[0]) > 0) + sum(others) > 1:
            raise InputError(
                f"has a quote on line {record.line} that joins the rows up to line "
                f"{record.line + len(record.source) - 1} into one cell. If it is a ditto mark or stands for inches, "
                'replace it, or write it as """". If the cell is meant so, take out its line breaks.'
            )

    def _is_comment(self, record: Record) -> bool:
        (line, cells, source), first = record, record.cells[0].strip()
        hashes, fits = _hashes(source[0]), self._fits(cells)
        if self.comments is False or (self.comments and hashes):
            return self.comments
        if first in self.names and fits:
            return False
        if _hashes(first):
            bare = first.lstrip("# \t")
            is_prose = not any(map(is_number, (bare, *cells[1:])))
            is_code = bare and first == f"#{bare}"  # as in #N/A or #ff0000
            if is_prose and not (is_code and (fits or self._usual_hashes)):
                return True
            if not self._usual_hashes and (not fits or (0 in self.numeric and is_number(bare))):
                remedy = " Say whether # starts a comment with --comments or --no-comments (DataFile's `comments`)."
                self._warn("comment", f"line {line}, which starts with # but holds numbers", remedy)
                return True
            if not hashes or 0 in self.numeric:  # quoted, or a spreadsheet's error
                return False
        if self.comments is None and fits:
            self._check_alike(line, first, hashes)
        return False

    def _check_alike(self, line: int, first: str, hashes: int) -> None:
        if self._usual_hashes is None:
            self._usual_hashes, self._first = hashes, (line, first)
        elif hashes != self._usual_hashes:
            line, first = (line, first) if hashes > self._usual_hashes else self._first
            raise InputError(
                f"has {first[:40]!r} at the start of line {line}, which may be data or a row that is commented out. "
                "Say which with --comments or --no-comments, or ort_ops.DataFile(path, comments=True or False)."
            )
