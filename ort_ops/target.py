"""What a loss tells the data about a target."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["values", "binary", "classes"]


@dataclass(frozen=True)
class Target:
    """An input of the batch that a loss compares an output with."""

    name: str
    output: str
    kind: Kind
    classes: int | None = None
    axis: int = -1
    ignore_index: int | None = None
