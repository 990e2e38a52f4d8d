"""Converts between rows with offsets and a padded tensor with a mask, for arrays and inside a graph."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Value, dims, dtypes, idioms
from ort_ops.ragged import levels, offsets

_BAD_OFFSETS = (
    "to_padded: offsets must start at 0, never decrease, and end at the number of rows, or of the next level's "
    f"sequences. {offsets.LENGTHS_HINT}"
)


def _check_shapes(padded: Any, mask: Any) -> None:
    if mask.shape is None or len(mask.shape) < 2:
        raise InputError(
            f"The mask has shape {dims.show(mask.shape)}, but needs [sequences, positions], and one more axis for "
            "each further level."
        )
    if padded.shape is not None and dims.shapes_differ(padded.shape[: len(mask.shape)], mask.shape):
        raise InputError(
            f"The mask has shape {dims.show(mask.shape)}, but the padded tensor's, {dims.show(padded.shape)}, "
            "does not start with that."
        )


def unpad_array(padded: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    _check_shapes(padded, mask)
    for index in np.flatnonzero((mask != 0) & (mask != 1))[:1]:
        raise InputError(
            f"The mask holds {mask.flat[index]}, but needs 1 or True for a row and 0 or False for padding."
        )
    present = mask.astype(bool)
    values, found = padded[present], list[np.ndarray]()
    while present.ndim > 1:
        counts = present.sum(-1)
        present = counts > 0
        found.insert(0, levels.from_counts(counts[present] if counts.ndim > 1 else counts))
    return values, found


def pad_array(values: np.ndarray, found: Sequence[np.ndarray], pad_value: Any) -> tuple[np.ndarray, np.ndarray]:
    if values.dtype.kind in "iub" and not (np.isfinite(pad_value) and _fits(pad_value, values.dtype)):
        raise InputError(f"pad_value is {pad_value!r}, which {values.dtype.name} cannot hold.")
    mask = np.ones(len(found[0]) - 1, bool)
    for bounds in found:
        counts = np.zeros(mask.shape, np.int64)
        counts[mask] = np.diff(bounds)
        mask = np.arange(counts.max(initial=0)) < counts[..., None]
    dtype = object if values.dtype.kind in "US" else values.dtype  # a longer text would be cut short
    padded = np.full(mask.shape + values.shape[1:], pad_value, dtype)
    padded[mask] = values
    return padded, mask


def _fits(number: Any, dtype: np.dtype) -> bool:
    return bool(np.asarray(number).astype(dtype) == number)


def _where_true(mask: Value) -> Value:
    return mask.builder.NonZero(mask.reshape(-1))[0]


def unpad(padded: Value, mask: Value) -> tuple[Value, list[Value]]:
    _check_shapes(padded, mask)
    if mask.dtype in dtypes.FLOATS:  # it may well be an additive mask, where 0 marks the rows
        raise InputError(f"The mask is {dtypes.show(mask.dtype)}, but needs bool or integers. Compare it: mask > 0.")
    g, rank = mask.builder, idioms.static_rank(mask)
    leading = idioms.shape_of(padded, 0, rank)
    present = idioms.require(
        mask.astype(dtypes.BOOL),
        ~idioms.shape_of(mask).equal(leading),
        "from_padded: the padded tensor's shape must start with the mask's",
    )
    values = padded.reshape(idioms.product(leading), idioms.shape_of(padded, rank))[_where_true(present)]
    found = list[Value]()
    for axis in reversed(range(1, rank)):
        zeros = idioms.repeated(0, g.vector(idioms.shape_of(present, 0, axis), 1))  # CUDA cannot sum an empty axis
        counts = g.Concat(present.astype(dtypes.INT64), zeros, axis=axis).sum(axis)
        present = counts > 0
        found.insert(0, offsets.from_lengths(counts.reshape(-1)[_where_true(present)] if axis > 1 else counts))
    return values, found


def pad(values: Value, found: Sequence[Value], pad_value: Any) -> tuple[Value, Value]:
    g = values.builder
    faults = g.vector(*(check.bad for checks in levels.value_checks(found, values) for check in checks)).sum()
    # A step of 0 makes Range fail, on CUDA too, before bad offsets can size or index anything.
    step = faults.equal(0).astype(dtypes.INT64)
    chosen, mask = idioms.arange(idioms.size_of(found[0], 0) - 1), None
    for bounds in found:
        counts = bounds[1:] - bounds[:-1]
        places = g.op("Range", 0, g.vector(0, counts).max(), step, name=_BAD_OFFSETS)
        # Padding points one past the last entry, where a spare one stands.
        mask = places < g.vector(counts, 0)[chosen][..., None]
        chosen = g.Where(mask, bounds[chosen][..., None] + places, bounds[-1])
    assert mask is not None
    spare = g.Expand(g.operand(pad_value, values), g.vector(1, idioms.shape_of(values, 1)))
    return g.Concat(values, spare, axis=0)[chosen], mask
