"""Checks a batch against the step's inputs, and converts it to their types."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ort_ops import limits
from ort_ops.data import labels, ragged_batches, uneven
from ort_ops.data.ports import Port, ports_of
from ort_ops.data.spool import DiskArray
from ort_ops.errors import InputError, nearest
from ort_ops.ir import Value, dims
from ort_ops.ragged import arrow, names
from ort_ops.target import MASK, PADDING, TARGET, TOKENS, Target, is_cache


def as_array(name: str, given: Any, target: Target | None = None) -> np.ndarray:
    limits.check_nesting(given, repr(name))
    if target is not None and target.kind == "sequence" and (rows := uneven.rows_in(given)) is not None:
        return uneven.padded(rows, PADDING)
    if isinstance(given, np.ma.MaskedArray) and given.mask.any():  # np.asarray would uncover what the mask hides
        raise InputError(f"{name}[{given.mask.argmax()}] is masked. Fill it in (filled), or drop its row.")
    try:
        if arrow.is_array(given) and arrow.is_list(given.type):
            return arrow.flatten(given, 0)[0]
        return np.asarray(given)
    except arrow.NullEntry as error:
        raise InputError(f"{name!r}: {error}") from None
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name!r} is not a rectangular array. Pad its rows to one length, or make the model's input ragged. "
            f"({error})"
        ) from None


def converted(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """The array in another type, unless that would change what it says."""
    if array.dtype == dtype:
        return array
    if labels.is_text(array) or array.dtype.kind in "cmM" or array.dtype.names:
        found = f"text, such as {str(array.flat[0])!r}" if array.size and labels.is_text(array) else array.dtype
        raise InputError(f"{name!r} holds {found}, but the model takes {dtype.name}. Convert it to numbers.")
    try:
        with np.errstate(all="ignore"):
            array = array.astype(np.float64) if array.dtype.kind == "O" else array
            result = array.astype(dtype)
            lost = result != array if dtype.kind in "iub" else np.isinf(result) & np.isfinite(array)
    except (ValueError, TypeError):
        raise InputError(f"{name!r} holds objects that are not numbers, but the model takes {dtype.name}.") from None
    if lost.any():
        index = int(lost.argmax())
        raise InputError(f"{name}[{index}] is {array.flat[index]}, which the model's {dtype.name} cannot hold.")
    return result


class Fed(dict[str, np.ndarray]):
    """A batch in the step's own form, whose rows need not be its examples. A process without any borrows another's."""

    def __init__(self, feeds: Mapping[str, np.ndarray], examples: int) -> None:
        super().__init__(feeds)
        self.examples = examples


class Inputs:
    """The inputs that a batch feeds."""

    # Called once, if the data shows that the model takes single examples. It describes the inputs anew, or raises.
    add_batch_axis: Callable[[], None] | None = None
    batch_obstacle: str | None = None
    of_the_model: Collection[str | None] = ()  # the inputs that no loss has added
    reads_text = False
    mask_is_optional = False  # even for rows of one length

    def __init__(self, inputs: Mapping[str, Value], targets: Sequence[Target], unused: Sequence[str]) -> None:
        self.describe(inputs, targets, unused)

    def describe(self, inputs: Mapping[str, Value], targets: Sequence[Target], unused: Sequence[str]) -> None:
        self.ports, self.targets, self.unused = ports_of(inputs, targets), targets, unused
        # What a user supplies, of which a ragged input is one entry.
        self.entries = {name: port for name, port in self.ports.items() if names.owner(name, self.ports) is None}
        self._ragged = [port for port in self.entries.values() if port.levels]
        self._offsets = {name for port in self._ragged for name in port.given_levels}
        # Where a mask tells the model which positions count, rows of uneven length can be padded.
        mask = self.ports.get(MASK)
        self._pads = not self._ragged and (self.reads_text or (mask is not None and len(mask.shape or ()) == 2))
        # The target that class names belong to.
        self.labelled = next((each for each in self.targets if each.has_labels), None)

    def by_name(self, given: Any) -> dict[str, Any]:
        """One entry for each input, from a mapping, an Arrow table, or a tuple in the inputs' order.

        A ragged input becomes its rows and its checked offsets.
        """
        named = self._named(self._with_mask(given))
        if self._ragged:
            named = {**named, **ragged_batches.tensors(self._ragged, named)}
        return {name: named[name] for name in self.ports}

    @property
    def longest(self) -> int | None:
        """The length of a row of tokens, if the model fixes it."""
        shape = self.ports[TOKENS].shape if TOKENS in self.ports else None
        return shape[-1] if shape and isinstance(shape[-1], int) else None

    def _with_mask(self, given: Any) -> Any:
        if MASK not in self.ports or not self._pads or not isinstance(given, Mapping) or MASK in given:
            return given
        first = given.get(TOKENS, next(iter(given.values()), None))
        if (rows := uneven.rows_in(first)) is not None:
            return {**given, MASK: uneven.of(np.ones(len(row), np.int64) for row in rows)}
        return {**given, MASK: np.ones(np.shape(first), np.int64)} if self.mask_is_optional else given

    def arrays(self, given: Any) -> dict[str, Any]:
        """`by_name`, as arrays. Uneven rows stay so, as an array of arrays."""
        found: dict[str, Any] = {}
        for name, each in self.by_name(given).items():
            port = self.ports[name]
            is_sequence = port.target is not None and port.target.kind == "sequence"
            rows = uneven.rows_in(each) if self._pads and not is_sequence and len(port.shape or ()) == 2 else None
            if rows is not None and (uneven.holds_rows(each) or len(set(map(len, rows))) > 1 or name == MASK):
                found[name] = rows
            else:
                found[name] = each if isinstance(each, DiskArray) else as_array(name, each, port.target)
        return found

    def check_all(self, arrays: Mapping[str, Any]) -> None:
        """Raise for what only the whole data set shows."""

    def _padded(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        listed = {name: rows for name, rows in arrays.items() if self._pads and uneven.holds_rows(rows)}
        if len({tuple(map(len, rows)) for rows in listed.values()}) > 1:
            raise InputError(
                f"The rows of {' and '.join(map(repr, listed))} differ in length. Give each token an entry in all."
            )
        found = dict(arrays)
        for name, rows in listed.items():
            target, width = self.ports[name].target, (self.ports[name].shape or (None,))[-1]
            if target is not None and target.ignore_index is None:
                raise InputError(
                    f"{name!r} has rows of uneven length, but its loss has no ignore_index to pad them with."
                )
            fill = 0 if target is None else target.ignore_index or 0
            found[name] = uneven.padded(rows, fill, width if isinstance(width, int) else None)
        return found

    def is_table(self, given: Any) -> bool:
        """Whether this is an Arrow table or record batch with a column for one of the inputs."""
        return arrow.is_table(given) and not self.entries.keys().isdisjoint(given.column_names)

    def _named(self, given: Any) -> Mapping[str, Any]:
        if isinstance(given, tuple | list):
            for order in (self.entries, self.ports):
                if len(given) == len(order):
                    return dict(zip(order, given, strict=True))
        if self.is_table(given):
            given = dict(zip(given.column_names, given.columns, strict=True))
        expected = ", ".join(map(repr, self.entries))
        if not isinstance(given, Mapping):
            found = type(given).__name__ + (f" of {len(given)}" if isinstance(given, tuple | list) else "")
            raise InputError(f"A batch is a dict or tuple of the arrays {expected}, but this is a {found}.")
        missing = [name for name in self.entries if name not in given]
        for name in given:
            if name in self.unused and is_cache(name) and np.size(given[name]):
                raise InputError(f"{name!r} holds earlier tokens, but training reads each text whole. Leave it out.")
            if name not in self.entries and name not in self._offsets and name not in self.unused:
                hint = nearest(name, missing) if missing else "Leave it out."
                hint = f"Call it {TARGET!r}." if name == "labels" and TARGET in self.entries else hint
                hint = "Set sample_weight=True on the loss." if name == "sample_weight" and not missing else hint
                if (owner := names.owner(str(name), given)) in self.entries:
                    hint = f"The model takes {len(self.ports[owner].levels)} levels of offsets for {owner!r}."
                raise InputError(f"The data has {name!r}, but the inputs are {expected}. {hint}")
        if missing:
            raise InputError(f"The data lacks {' and '.join(map(repr, missing))}. The inputs are {expected}.")
        return given

    def feeds(self, batch: Any, class_names: Sequence[str] | None) -> dict[str, np.ndarray]:
        feeds: dict[str, np.ndarray] = {}
        sizes: dict[dims.Dim, tuple[int, str]] = {}
        arrays = self._padded({name: np.asarray(each) for name, each in self.arrays(batch).items()})
        if self.add_batch_axis is not None and self._are_many_examples(arrays):
            self.add_batch_axis()
        for name, array in arrays.items():
            port = self.ports[name]
            if self.labelled is not None and name == self.labelled.name:
                array = labels.encode(array, class_names, self.labelled)
            array = _fitted(converted(array, port.dtype, name), port, self.batch_obstacle)
            for wanted, size in zip(port.shape or (), array.shape, strict=False):
                first, owner = sizes.setdefault(wanted, (size, name))
                if size != first:
                    raise InputError(
                        f"{name!r} has shape {list(array.shape)}, so its size {wanted} is {size}, "
                        f"but {owner!r} makes that {first}."
                    )
            feeds[name] = np.array(array, order="C", copy=None)
        return feeds

    def _are_many_examples(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Whether each of the model's own tensors is given as a stack of them, and one would not fit otherwise."""
        ports = [port for port in self.ports.values() if port.shape and port.name in self.of_the_model]
        pairs = [(arrays[port.name].shape, port.shape or (), port.fixed_rows == 1) for port in ports]
        are_stacks = all(not dims.shapes_differ(given[1:], own[is_one:]) for given, own, is_one in pairs)
        return not self._ragged and are_stacks and any(dims.shapes_differ(given, own) for given, own, _ in pairs)


def _fitted(array: np.ndarray, port: Port, batch_obstacle: str | None) -> np.ndarray:
    if port.shape is None:
        return array
    given = list(array.shape)
    if port.target is not None and array.ndim and array.ndim + 1 == len(port.shape) and port.shape[1] == 1:
        array = array[:, None]
    elif port.target is not None and array.ndim and array.ndim + 1 == len(port.shape) and port.shape[-1] == 1:
        array = array[..., None]
    elif port.target is not None and len(port.shape) == 1 and array.shape[1:] == (1,):
        array = array[:, 0]
    if not dims.shapes_differ(array.shape, port.shape):
        return array
    hint = ""
    if port.fixed_rows is not None and array.ndim and not dims.shapes_differ(array.shape[1:], port.shape[1:]):
        hint = f" It takes only batches of {port.fixed_rows}; export it with a dynamic first axis for other sizes."
        hint += f" {batch_obstacle}" if batch_obstacle else ""
    elif port.target is not None and port.target.kind == "classes" and array.ndim > len(port.shape):
        hint = " Give class numbers, not one-hot rows."
    elif port.target is not None and port.target.kind == "classes" and port.target.axis == -1 and array.ndim > 1:
        hint = " If the classes are on the output's axis 1, say so with CrossEntropy(axis=1) (--axis 1)."
    elif port.target is not None and port.target.kind == "binary" and array.ndim + 1 == len(port.shape):
        hint = " For class numbers, give the loss the classes' `axis` (--axis), or choose cross_entropy."
    raise InputError(f"{port.name!r} has shape {given}, but the model needs {dims.show(port.shape)}.{hint}")


def row_count(feeds: Mapping[str, np.ndarray]) -> int:
    """How many examples a batch holds. Those of a ragged input are its outermost sequences."""
    if isinstance(feeds, Fed):
        return feeds.examples
    sizes = (len(feeds.get(names.of_level(name, 0), ())) - 1 for name in feeds)
    if (sequences := next((size for size in sizes if size > 0), None)) is not None:
        return sequences
    return next((size for size in _lengths(feeds) if size), int(not has_no_rows(feeds)))


def has_no_rows(feeds: Mapping[str, np.ndarray]) -> bool:
    lengths = _lengths(feeds)
    return bool(lengths) and not any(lengths)


def _lengths(feeds: Mapping[str, np.ndarray]) -> list[int]:
    return [len(array) for name, array in feeds.items() if array.ndim and names.owner(name, feeds) is None]
