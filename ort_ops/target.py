"""What a loss tells the data about a target."""

import re
from dataclasses import dataclass
from typing import Literal

Kind = Literal["values", "binary", "classes", "distribution", "sequence", "tokens", "preferences", "matches"]
PADDING = -100  # after the last label of a sequence, and for a token that does not count

# The inputs of a language model, and those that its losses add.
TOKENS, MASK, POSITIONS, DECODER_PREFIX = "input_ids", "attention_mask", "position_ids", "decoder_"
TARGET, SCORED, SIGNS, GROUPS = "target", "scored_tokens", "signs", "groups"
# How a batch's examples may lie: all in one row, several in each of some rows, or each in its own.
Packing = Literal["joined", "packed", "rows"]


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


def is_cache(name: str | None) -> bool:
    """Whether a language model's input holds the keys or values of earlier tokens."""
    return bool(re.search(r"past(_key|_value|[._]\d)", name or ""))
