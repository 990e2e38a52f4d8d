"""What a loss tells the data about a target."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["values", "binary", "classes", "distribution", "sequence"]
PADDING = -100  # after the last label of a sequence


@dataclass(frozen=True)
class Target:
    """An input of the batch that a loss compares an output with."""

    name: str
    output: str
    kind: Kind
    classes: int | None = None
    axis: int = -1  # of the classes; for a sequence, of time
    ignore_index: int | None = None
    probabilities: bool = False  # whether the output holds those, and not logits
    blank: int = 0
    lengths: str | None = None  # the input with a sequence's number of frames

    @property
    def has_labels(self) -> bool:
        """Whether it can hold the names of classes."""
        return self.kind in ("binary", "classes")
