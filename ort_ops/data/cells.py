"""Turns the cells of a CSV's column into numbers or labels."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache

import numpy as np

from ort_ops.data import numerals
from ort_ops.data.labels import Classes, folded
from ort_ops.errors import InputError, nearest

_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "?", "-"}
_NAME_THEM = "list all classes in `labels` (--labels)"


def is_number(cell: str) -> bool:
    return any(numerals.parse(cell, mark) is not None for mark in ".,")


def is_missing(cell: str) -> bool:
    return folded(cell) in _MISSING


def are_labels(cells: Iterable[str], classes: Classes | None) -> bool:
    """Whether a target's column holds the names of classes, and not their numbers."""
    if classes is None:
        return not is_number(next(iter(cells), "0"))

    @lru_cache(2**12)
    def kind(cell: str) -> tuple[bool, bool]:
        needs_decimal_mark = len(numerals.decimal_marks(cell)) > 1 and cell.strip() not in classes.names
        return classes.of_text(cell) is not None and not needs_decimal_mark, is_number(cell)

    has_other_numbers = False
    for is_name, is_numeral in map(kind, cells):
        if is_name and not is_numeral:
            return True
        has_other_numbers |= is_numeral and not is_name
    return not has_other_numbers


def _missing(name: str, line: int, cell: str, may_be_label: bool) -> InputError:
    found = f"{cell.strip()!r}" if cell.strip() else "nothing"
    otherwise = f" If that is a class, {_NAME_THEM}." if may_be_label and cell.strip() else ""
    return InputError(
        f"has {found} in column {name!r} on line {line}. Fill the value in, or remove the line.{otherwise}"
    )


def labels(cells: Sequence[str], lines: Sequence[int], name: str, classes: Classes | None) -> np.ndarray:
    for cell in dict.fromkeys(cells):
        if classes is not None and classes.of_text(cell) is not None:
            continue
        if is_missing(cell):
            raise _missing(name, lines[cells.index(cell)], cell, may_be_label=True)
        if any("\udc80" <= character <= "\udcff" for character in cell):
            raise InputError(f"has bytes that are not text on line {lines[cells.index(cell)]}. Save it as UTF-8.")
        if classes is not None:
            raise InputError(
                f"has {cell.strip()!r}, which is not a known label. {nearest(cell.strip(), classes.names)} "
                f"It is in column {name!r} on line {lines[cells.index(cell)]}."
            )
        if is_number(cell) and folded(cell) not in ("true", "false"):
            raise InputError(
                f"has text labels in column {name!r}, but the number {cell!r} on line {lines[cells.index(cell)]}. "
                f"Use only text, or only numbers, or {_NAME_THEM}."
            )
    return np.array([sys.intern(cell.strip()) for cell in cells], object)


def numbers(cells: Sequence[str], lines: Sequence[int], name: str, decimal: str, may_be_label: bool) -> np.ndarray:
    joined = "".join(cells)
    if "_" not in joined and (decimal == "." or "." not in joined):  # most files need no grammar
        with suppress(ValueError):
            plain = np.array(cells if decimal == "." else [cell.replace(",", ".") for cell in cells], np.float64)
            if np.isfinite(plain).all():
                return plain
    found = [numerals.parse(cell, decimal) for cell in cells]
    if None not in found:
        return np.array(found, np.float64)
    line, cell = lines[found.index(None)], cells[found.index(None)]
    if is_missing(cell):
        raise _missing(name, line, cell, may_be_label)
    remedy = f"Correct it, or {_NAME_THEM if may_be_label else 'leave the column out with --ignore'}."
    if is_number(cell):
        remedy = f"The decimal mark is {decimal!r} elsewhere in the file; use one throughout."
    raise InputError(f"has {cell.strip()[:80]!r} in column {name!r} on line {line}, but needs a number. {remedy}")
