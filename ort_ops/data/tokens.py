"""The batches of language models and sentence encoders, from what users give to what a step takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ort_ops import limits
from ort_ops.data import packing, uneven
from ort_ops.data.batches import Fed, Inputs, as_array, converted
from ort_ops.data.ports import ports_of
from ort_ops.data.spool import DiskArray
from ort_ops.errors import InputError, ModelError, some
from ort_ops.ir import Value, dims, dtypes
from ort_ops.target import (
    DECODER_PREFIX,
    GROUPS,
    MASK,
    PADDING,
    POSITIONS,
    SCORED,
    SIGNS,
    TARGET,
    TOKENS,
    Packing,
    Target,
)

_INT64 = np.dtype(np.int64)
_NOTHING_COUNTS = f"No token of the data would count. Check that {TARGET!r} is not all {PADDING}, nor the mask all 0."


def _whole(given: Any) -> Any:
    return given[np.arange(given.shape[0])] if isinstance(given, DiskArray) else given


def _rows(name: str, given: Any) -> np.ndarray:
    """An array of int64 arrays."""
    limits.check_nesting(given, repr(name))
    if (rows := uneven.rows_in(given)) is None:
        if (array := as_array(name, given)).ndim != 2 and array.size:
            raise InputError(f"{name!r} has shape {list(array.shape)}, but needs [batch, length].")
        return uneven.of(converted(array, _INT64, name))
    return uneven.of(converted(row, _INT64, name) for row in rows)


def _ungrouped(name: str, given: Any) -> tuple[Any, int]:
    """The members of all groups, one after the other, and how many each group has."""
    limits.check_nesting(given, repr(name))
    groups = given if isinstance(given, list | tuple) else np.asarray(_whole(given))
    if isinstance(groups, np.ndarray) and groups.ndim >= (2 if groups.dtype == object else 3):
        return groups.reshape(groups.shape[0] * groups.shape[1], *groups.shape[2:]), groups.shape[1]
    is_nested = not isinstance(groups, np.ndarray) and all(
        hasattr(group, "__len__") and all(hasattr(member, "__len__") for member in group) for group in groups
    )
    if not is_nested or len(sizes := set(map(len, groups))) != 1:
        raise InputError(f"{name!r} must be [examples, texts, length], with equally many texts in each example.")
    return [member for group in groups for member in group], sizes.pop()


def _check_range(name: str, rows: np.ndarray, classes: int | None, may_be: int | None = None) -> None:
    for number, row in enumerate(rows):
        if (wrong := ((row < 0) | (row >= (classes or np.inf))) & (row != may_be)).any():
            tokens = f"from 0 to {classes - 1}" if classes else "not negative"
            raise InputError(
                f"{name!r} has {row[wrong][0]} in row {number}, but the model's tokens are {tokens}. "
                "Use the model's own tokenizer."
            )


class Tokens(Inputs):
    """For a decoder. By name, each example is its tokens without padding, and a target that lines up with them."""

    reads_text = True

    def __init__(self, layout: Packing, positions: int | None, rounds: bool) -> None:
        self._packing, self._positions, self._rounds = layout, positions, rounds

    def describe(self, inputs: Mapping[str, Value], targets: Sequence[Target], unused: Sequence[str]) -> None:
        if others := [name for name in inputs if name not in (TOKENS, POSITIONS, SCORED, TARGET, SIGNS)]:
            raise ModelError(
                f"The step needs {some(others)}, which cannot be packed with the tokens. Export the model without "
                "that, and add no other loss."
            )
        self._fed, self._target = ports_of(inputs, ()), targets[0]
        self.group_size = 2 if SIGNS in inputs else 1
        given = Value(inputs[TOKENS].builder, dtypes.INT64, dims.unknown(1 + self.group_size))
        super().describe({TOKENS: given, TARGET: given}, targets, [name for name in unused if name != POSITIONS])

    @property
    def longest(self) -> int | None:
        return width if isinstance(width := (self._fed[TOKENS].shape or (None, None))[1], int) else self._positions

    def by_name(self, given: Any) -> dict[str, Any]:
        if isinstance(given, tuple | list) and 0 < len(given) <= 3:
            given = dict(zip((TOKENS, MASK, TARGET) if len(given) == 3 else (TOKENS, TARGET), given, strict=False))
        elif self.is_table(given):
            given = dict(zip(given.column_names, given.columns, strict=True))
        elif not isinstance(given, Mapping):
            self._named(given)
        mask = given.get(MASK)
        named = self._named({TARGET: given.get(TOKENS), **{k: v for k, v in given.items() if k != MASK}})
        texts, labels, masks = (
            self._members(name, named[TOKENS] if each is None else each)
            for name, each in ((TOKENS, named[TOKENS]), (TARGET, named[TARGET]), (MASK, mask))
        )
        for name, rows in ((TARGET, labels), (MASK, masks)):
            if list(map(len, rows)) != list(map(len, texts)):
                raise InputError(f"{name!r} must have the shape of {TOKENS!r}. The loss shifts the target by itself.")
        if mask is not None:
            texts, labels = (
                uneven.of(row[own != 0] for row, own in zip(rows, masks, strict=True)) for rows in (texts, labels)
            )
        if (length := max(map(len, texts), default=0)) > (self.longest or length):
            raise InputError(f"A text has {length} tokens, but the model takes at most {self.longest}. Cut it.")
        _check_range(TOKENS, texts, self._target.classes)
        _check_range(TARGET, labels, self._target.classes, PADDING)
        shape = (-1, 2) if self.group_size == 2 else (-1,)
        return {TOKENS: texts.reshape(shape), TARGET: labels.reshape(shape)}

    def _members(self, name: str, given: Any) -> np.ndarray:
        if self.group_size == 1:
            return _rows(name, _whole(given))
        members, size = _ungrouped(name, given)
        if size != 2:
            raise InputError(
                f"{name!r} has {size} texts in each example, but needs the chosen one and the rejected one."
            )
        return _rows(name, members)

    def arrays(self, given: Any) -> dict[str, Any]:
        return self.by_name(given)

    def check_all(self, arrays: Mapping[str, Any]) -> None:
        if not any((labels[1:] != PADDING).any() for labels in arrays[TARGET].flat):
            raise InputError(_NOTHING_COUNTS)

    def feeds(self, batch: Any, class_names: Sequence[str] | None) -> dict[str, np.ndarray]:
        if isinstance(batch, Fed):
            return batch
        texts, labels = (each.reshape(-1) for each in self.by_name(batch).values())
        if not len(texts):
            return {name: np.zeros([0] * len(port.shape or ()), port.dtype) for name, port in self._fed.items()}
        feeds, owners = packing.pack(
            texts, labels, self._packing, self._fed[TOKENS].shape or dims.unknown(2), self._rounds
        )
        if SIGNS in self._fed:
            feeds[SIGNS] = np.zeros((len(texts) // 2, len(feeds[SCORED])), np.float32)
            feeds[SIGNS][owners // 2, np.arange(len(owners))] = 1 - 2 * (owners % 2)
        typed = {name: feeds[name].astype(port.dtype, copy=False) for name, port in self._fed.items()}
        return Fed(typed, len(texts) // self.group_size)


class SourceAndTarget(Inputs):
    """For an encoder and a decoder, which reads the start token and then the target."""

    reads_text = True

    def __init__(self, start: object, rounds: bool) -> None:
        if not isinstance(start, int):
            raise ModelError(
                "The decoder's first token is not known. Put the model's config.json, with its decoder_start_token_id, "
                "beside it."
            )
        self._start, self._rounds = start, rounds

    def describe(self, inputs: Mapping[str, Value], targets: Sequence[Target], unused: Sequence[str]) -> None:
        if SIGNS in inputs:
            raise ModelError("dpo takes a model without an encoder. Choose next_token for this one.")
        self._fed, decoder = ports_of(inputs, ()), inputs[DECODER_PREFIX + TOKENS]
        own = {
            name: x for name, x in inputs.items() if name not in (DECODER_PREFIX + TOKENS, POSITIONS, SCORED, TARGET)
        }
        own[TARGET] = Value(decoder.builder, dtypes.INT64, (*(decoder.shape or ())[:1], dims.fresh()))
        super().describe(own, [replace(targets[0], kind="sequence")], unused)
        self.targets = targets

    def check_all(self, arrays: Mapping[str, Any]) -> None:
        if (_whole(arrays[TARGET]) == PADDING).all():
            raise InputError(_NOTHING_COUNTS)

    def feeds(self, batch: Any, class_names: Sequence[str] | None) -> dict[str, np.ndarray]:
        if isinstance(batch, Fed):
            return batch
        feeds = super().feeds(batch, class_names)
        labels, port = feeds[TARGET], self._fed[DECODER_PREFIX + TOKENS]
        _check_range(TARGET, labels, self.targets[0].classes, PADDING)
        length = max(2, 1 + np.flatnonzero((labels != PADDING).any(0)).max(initial=0))
        fixed = (port.shape or (None, None))[1]
        width = fixed if isinstance(fixed, int) else packing.rounded(int(length), 4) if self._rounds else length
        if length > width:
            raise InputError(
                f"A target has {length} tokens, but the model takes {width}. Export it with an open length."
            )
        labels = np.pad(labels[:, :width], [(0, 0), (0, max(width - labels.shape[1], 0))], constant_values=PADDING)
        earlier = np.pad(np.maximum(labels[:, :-1], 0), [(0, 0), (1, 0)], constant_values=self._start)
        places = np.flatnonzero(labels != PADDING)
        feeds |= {port.name: earlier.astype(port.dtype), POSITIONS: np.indices(labels.shape, np.int64)[1]}
        feeds |= packing.scored(places, labels.flat[places], self._rounds)
        return Fed(feeds, len(labels)) if len(labels) else {name: array[:0] for name, array in feeds.items()}


class Groups(Inputs):
    """For a contrastive loss. Each input has an axis for the texts of an example, which the model sees as rows."""

    reads_text = True

    def __init__(self) -> None:
        """`describe` sets it up."""

    def describe(self, inputs: Mapping[str, Value], targets: Sequence[Target], unused: Sequence[str]) -> None:
        own = {name: value for name, value in inputs.items() if name != GROUPS}
        self._flat = Inputs(own, (), unused)
        super().describe(own, targets, unused)

    def by_name(self, given: Any) -> dict[str, Any]:
        named = dict(self._named(given) if not isinstance(given, Mapping) else given)
        found = {name: _ungrouped(name, each) for name, each in named.items()}
        if len(sizes := {size for _, size in found.values()}) != 1 or (size := sizes.pop()) < 2:
            raise InputError(
                "Each input needs the axes [examples, texts, ...]: an anchor, its match, and any negatives."
            )
        flat = self._flat.arrays({name: members for name, (members, _) in found.items()})
        return {name: array.reshape(len(array) // size, size, *array.shape[1:]) for name, array in flat.items()}

    def arrays(self, given: Any) -> dict[str, Any]:
        return self.by_name(given)

    def feeds(self, batch: Any, class_names: Sequence[str] | None) -> dict[str, np.ndarray]:
        if isinstance(batch, Fed):
            return batch
        arrays = self.by_name(batch)
        count, size = next(iter(arrays.values())).shape[:2]
        flat = {name: array.reshape(count * size, *array.shape[2:]) for name, array in arrays.items()}
        return Fed(self._flat.feeds(flat, None) | {GROUPS: np.arange(count * size).reshape(count, size)}, count)
