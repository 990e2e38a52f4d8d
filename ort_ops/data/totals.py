"""Notices rows of a CSV that sum up the others."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ort_ops.errors import InputError

_WORD = re.compile(r"^ *((?:grand |sub-?)?totals?|sum|mean|average):? *$", re.IGNORECASE | re.MULTILINE)
_FEWEST_TERMS = 3  # with fewer, small whole numbers add up by chance


class Totals:
    """Sees each chunk of rows. `names` are labels, which mean nothing more."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = {name.lower() for name in names}
        self._counts, self._first_lines = Counter[str](), dict[str, int]()
        self._sums: np.ndarray | int = 0
        self._terms: np.ndarray | int = 0
        self._last = np.zeros(0)
        self._last_line, self._last_has_word = 0, False

    def add(self, lines: Sequence[int], numbers: Sequence[np.ndarray], texts: Sequence[Sequence[str]]) -> None:
        self._last_line, self._last_has_word = lines[-1], False
        for cells in texts:
            for line, cell in zip(lines, cells, strict=True) if _WORD.search("\n".join(cells)) else ():
                if (found := _WORD.fullmatch(cell)) and (word := found[1].lower()) not in self._names:
                    self._counts[word] += 1
                    self._first_lines.setdefault(word, line)
                    self._last_has_word |= line == lines[-1]
        if numbers:
            with np.errstate(all="ignore"):
                self._sums += np.array([column.sum() for column in numbers])
            self._terms += np.array(list(map(np.count_nonzero, numbers)))
            self._last = np.array([column[-1] for column in numbers])

    def warnings(self) -> Iterator[str]:
        with np.errstate(all="ignore"):
            adds_up = np.isclose(self._sums - self._last, self._last, rtol=1e-3, atol=0)
        telling = (self._last != 0) & (self._terms > _FEWEST_TERMS)
        is_sum = adds_up.all() and telling.any()
        if is_sum and self._last_has_word:
            raise InputError(f"has the totals of its columns on line {self._last_line}. Remove that line.")
        if is_sum and (telling.sum() > 1 or not float(self._last[telling][0]).is_integer()):
            yield f"is read with line {self._last_line}, the sum of the rows above. Remove it if it is no data."
        for word, line in self._first_lines.items():
            if "total" in word or self._counts[word] == 1:  # "average" may be one grade of several
                yield f"is read with line {line}, which says {word!r}. Remove it if it sums up other rows."
