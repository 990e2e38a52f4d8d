"""Numbers as people and spreadsheets write them."""

import math
import re

_TIDY = str.maketrans({"\u2212": "-", "\u2013": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "\u2019": "'"})
_TIDY |= {wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}  # full-width forms
_TRUTH = {"true": 1.0, "false": 0.0}
_QUOTED_BY_EXCEL = re.compile(r"""="(.*)"|'(.*)""")


def _grammar(decimal: str, group: str) -> re.Pattern[str]:
    point = re.escape(decimal)
    grouped = rf"[1-9]\d{{0,2}}(?P<group>[{group} '])\d{{3}}(?:(?P=group)\d{{3}})*"
    return re.compile(rf"[-+]?(?:(?:{grouped}|\d+)(?:{point}\d*)?|{point}\d+)(?:[eE][-+]?\d+)?", re.ASCII)


_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}


def parse(cell: str, decimal: str) -> float | None:
    """The finite number in a cell, given its decimal mark; None if it holds anything else."""
    text = cell.translate(_TIDY).strip()
    if quoted := _QUOTED_BY_EXCEL.fullmatch(text):
        text = quoted[1] or quoted[2] or ""
    if (found := _GRAMMARS[decimal].fullmatch(text)) is None:
        return _TRUTH.get(text.lower())
    number = float(text.replace(found["group"] or " ", "").replace(decimal, "."))
    return number if math.isfinite(number) else None


def decimal_marks(cell: str) -> str:
    """The decimal marks under which a cell with a point or comma is a number: ".", ",", both or neither."""
    if "." not in cell and "," not in cell:
        return ""
    return "".join(mark for mark in ".," if parse(cell, mark) is not None)
