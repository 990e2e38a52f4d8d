"""Lets the sequence operators take ragged values, and works out the levels of their results."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Value, idioms
from ort_ops.ragged import offsets
from ort_ops.ragged.tensor import Ragged, RaggedValue, plain

Levels = tuple[Value, ...]


def sequences(function: str, x: Any, bounds: Any) -> tuple[Any, Any, Levels]:
    """The rows and the offsets to work on, and the levels of `x`, if it has any."""
    if not isinstance(x, Ragged):
        if bounds is None or isinstance(bounds, Ragged):
            raise InputError(
                f"{function} needs a Ragged, or rows and a vector of offsets. An operator that does not keep rows "
                "drops the levels; ort_ops.Ragged(values, other.offsets) puts them back."
            )
        return x, bounds, ()
    if bounds is not None:
        raise InputError(f"{function} takes no offsets with a Ragged, which has its own. Or pass its `.values`.")
    return x.values, x.offsets[-1], x.offsets


def reference(bounds: Any, y: Any, level: int) -> tuple[Any, Any, Levels]:
    """SequenceExpand's Offsets and Y, and the levels of its result."""
    if bounds is None and isinstance(y, Ragged):
        bounds, y = y, None
    if isinstance(bounds, Ragged):
        if y is not None:
            raise InputError("sequence_expand takes no `y` with a Ragged, which has its own rows. Leave it out.")
        count = len(bounds.offsets)
        if not isinstance(level, int | np.integer) or not -count <= level < count:
            raise InputError(f"level is {level!r}, but the reference has only the levels 0 to {count - 1}.")
        kept = bounds.offsets[: level % count + 1]
        return kept[-1], bounds.values if len(kept) == count else bounds.offsets[len(kept)][1:], kept
    if level != -1:
        raise InputError("`level` chooses among the levels of a Ragged. Pass one in place of the offsets.")
    if isinstance(y, RaggedValue):
        if bounds is not y.offsets[-1]:
            raise InputError(
                "sequence_expand: the offsets are not those of the ragged `y`. Pass `y` alone, or `.values`."
            )
        return bounds, y.values, y.offsets
    return bounds, y, ()


def repeated(levels: Levels, repeats: Any, new_last: Value) -> Levels:
    """The levels after SequenceRepeat. The copies of a sequence stay inside the one that held it."""
    if len(levels) == 1:
        return (new_last,)
    g = new_last.builder
    each = g.Expand(g.operand(plain(repeats), new_last), idioms.size_of(levels[-1], 0) - 1)
    # Gather would count a negative offset from the end, and on CUDA give 0 for one too large: keep them bad.
    parents, starts = levels[-2], offsets.from_lengths(idioms.with_rank(each, 1))
    valid = offsets.are_valid(parents, idioms.size_of(levels[-1], 0) - 1)
    return (*levels[:-2], g.Where(valid, starts[g.Where(valid, parents, 0)], -1), new_last)
