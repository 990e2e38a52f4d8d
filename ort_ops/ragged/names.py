"""How a ragged tensor is spelled in plain ones: `x` for its rows, and `x.offsets.0`, ... from the outermost level."""

import re
from collections.abc import Container
from itertools import count, takewhile

_OFFSETS = re.compile(r"(.+)\.offsets\.(?:0|[1-9][0-9]*)", re.DOTALL)


def of_level(name: str, level: int) -> str:
    return f"{name}.offsets.{level}"


def of_levels(name: str, present: Container[str]) -> list[str]:
    """The names of the offsets of `name`; none if it is not ragged."""
    return list(takewhile(present.__contains__, (of_level(name, level) for level in count())))


def owner(name: str, present: Container[str]) -> str | None:
    """The tensor that `name` holds offsets of, if it does."""
    found = _OFFSETS.fullmatch(name)
    return found[1] if found and found[1] in present and name in of_levels(found[1], present) else None
