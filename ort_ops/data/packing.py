"""Lays examples of uneven length out in rows, and lists the tokens that count."""

from collections.abc import Sequence

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Shape
from ort_ops.target import PADDING, POSITIONS, SCORED, TARGET, TOKENS, Packing

_LEAST_STEP = 64


def rounded(size: int, steps_per_doubling: int) -> int:
    """One of a few sizes, so that shapes recur and a GPU can replay its steps."""
    step = max(_LEAST_STEP, 2 ** (size.bit_length() - 1) // steps_per_doubling)
    return -(-size // step) * step


def _places(lengths: Sequence[int], width: int, shares_rows: bool) -> list[tuple[int, int]]:
    """Each example's row and first column. The longest go first, each into the first row with room."""
    if not shares_rows:
        return [(row, 0) for row in range(len(lengths))]
    used, places = list[int](), {}
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        row = next((row for row, taken in enumerate(used) if taken + lengths[index] <= width), len(used))
        used += [0] * (row == len(used))
        places[index], used[row] = (row, used[row]), used[row] + lengths[index]
    return [places[index] for index in range(len(lengths))]


def scored(places: np.ndarray, labels: np.ndarray, rounds: bool) -> dict[str, np.ndarray]:
    """With at least two entries, since a size of 0 or 1 would need a step of its own."""
    spare = (rounded(max(len(places), 2), 4) if rounds else max(len(places), 2)) - len(places)
    return {SCORED: np.pad(places, (0, spare)), TARGET: np.pad(labels, (0, spare), constant_values=PADDING)}


def pack(
    texts: Sequence[np.ndarray], labels: Sequence[np.ndarray], packing: Packing, shape: Shape, rounds: bool
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The step's inputs, and for each counted token its example. `shape` is that of the model's tokens."""
    counted = [np.flatnonzero(each[1:] != PADDING) for each in labels]
    # What follows the last token that counts cannot change the loss.
    lengths = [int(each[-1]) + 2 if len(each) else 0 for each in counted]
    fixed_rows, fixed_width = (size if isinstance(size, int) else None for size in shape)
    is_joined = packing == "joined" and len(set(lengths)) > 1 and fixed_rows in (None, 1) and fixed_width is None
    width = max(2, sum(lengths) if is_joined else max(lengths))
    width = fixed_width or (rounded(width, 8) if rounds else width)
    places = _places(lengths, width, packing != "rows")
    if (rows := max(places)[0] + 1) > (fixed_rows or rows):
        raise InputError(f"The batch fills {rows} rows, but the model takes {fixed_rows}. Use smaller batches.")
    tokens, positions = np.zeros((2, fixed_rows or rows, width), np.int64)
    for (row, first), text, length in zip(places, texts, lengths, strict=True):
        tokens[row, first : first + length], positions[row, first : first + length] = text[:length], np.arange(length)
    flat = np.concatenate([row * width + first + own for (row, first), own in zip(places, counted, strict=True)])
    following = np.concatenate([each[own + 1] for each, own in zip(labels, counted, strict=True)])
    owners = np.repeat(np.arange(len(texts)), list(map(len, counted)))
    return {TOKENS: tokens, POSITIONS: positions, **scored(flat, following, rounds)}, owners
