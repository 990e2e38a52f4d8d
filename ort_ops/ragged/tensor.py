"""`ort_ops.Ragged`, which holds either arrays or graph values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ort_ops.errors import InputError, nearest
from ort_ops.ir import Value, contents, dims, dtypes
from ort_ops.ir.operator import check_rank
from ort_ops.ragged import arrow, lists, names, padding
from ort_ops.ragged import levels as leveling
from ort_ops.ragged.offsets import from_lengths as offsets_in_graph
from ort_ops.ragged.offsets import offsets as offsets_of


class Ragged:
    """Sequences of different lengths: `values` holds all rows, and `offsets` a vector for each level, outermost first.

    `offsets` is given as one vector or as a list of them. With arrays this is data. With a graph value it is
    a graph value too, which acts as its rows and hands its levels on through row-wise operators.
    """

    values: Any
    offsets: tuple[Any, ...]

    def __new__(cls, values: Any, offsets: Any) -> Ragged:
        in_graph = any(isinstance(part, Value) for part in (values, *_listed(offsets)))
        return object.__new__(RaggedValue if in_graph else RaggedArray)

    def __init__(self, values: Any, offsets: Any) -> None:
        found = _listed(offsets)
        if isinstance(values, Ragged):
            values, found = values.values, [*found, *values.offsets]
        self._take(values, found)

    if TYPE_CHECKING:

        def __len__(self) -> int: ...

        def __getitem__(self, key: Any) -> Any: ...

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.offsets)

    def _take(self, values: Any, found: Sequence[Any]) -> None:
        raise NotImplementedError

    @staticmethod
    def from_lengths(values: Any, lengths: Any) -> Ragged:
        """From the length of each sequence: one vector, or a list with one for each level."""
        given = _listed(lengths)
        found: list[Any] = [offsets_in_graph(each) if isinstance(each, Value) else offsets_of(each) for each in given]
        if not any(isinstance(part, Value | Ragged) for part in (values, *found)):
            ends = [*(len(bounds) - 1 for bounds in found[1:]), len(_rows(values))]
            for counts, bounds, end in zip(given, found, ends, strict=True):
                if bounds[-1] != end:
                    what = "rows" if bounds is found[-1] else "sequences in the next level"
                    are_offsets = len(counts) and counts[0] == 0 and counts[-1] == end
                    hint = " Are these offsets? Use Ragged(values, offsets)." if are_offsets else ""
                    raise InputError(f"The lengths add up to {bounds[-1]}, but there are {end} {what}.{hint}")
        return Ragged(values, found)

    @staticmethod
    def from_lists(nested: Any, levels: int | None = None, dtype: Any = None) -> Ragged:
        """From a list of sequences. Without `levels`, each further list is a level, and an array holds rows."""
        values, found = lists.flatten(nested, None if levels is None else level_count(levels, 1))
        return Ragged(values if dtype is None else _converted(values, dtypes.parse(dtype).numpy()), found)

    @staticmethod
    def from_arrow(array: Any, levels: int | None = None) -> Ragged:
        """From an Arrow array of lists. Without `levels`, only innermost lists of fixed size belong to the rows."""
        return Ragged(*arrow.flatten(array, None if levels is None else level_count(levels, 1)))

    @staticmethod
    def from_padded(padded: Any, mask: Any) -> Ragged:
        """The rows of `padded` where `mask` is true. Each axis of the mask after its first gives a level."""
        if (g := next((part.builder for part in (padded, mask) if isinstance(part, Value)), None)) is None:
            return Ragged(*padding.unpad_array(_rows(padded), _rows(mask)))
        if isinstance(padded, Ragged) or isinstance(mask, Ragged):
            raise InputError("from_padded takes plain tensors. Pass `.values`.")
        return Ragged(
            *padding.unpad(*(part if isinstance(part, Value) else g.constant(part) for part in (padded, mask)))
        )

    @staticmethod
    def from_dict(tensors: Mapping[str, Any], name: str) -> Ragged:
        """From the plain tensors that a model has for it: `name`, `name.offsets.0`, and so on."""
        for key in (name, names.of_level(name, 0)):
            if key not in tensors:
                raise InputError(f"There is no tensor {key!r}. {nearest(key, tensors)}")
        return Ragged(tensors[name], [tensors[key] for key in names.of_levels(name, tensors)])

    @property
    def lengths(self) -> tuple[Any, ...]:
        """The length of each sequence, as a vector for each level."""
        return tuple(bounds[1:] - bounds[:-1] for bounds in self.offsets)

    def to_dict(self, name: str) -> dict[str, Any]:
        """The plain tensors that a model has for it under this name."""
        return {name: self.values} | {names.of_level(name, level): each for level, each in enumerate(self.offsets)}

    def to_padded(self, pad_value: Any = 0) -> tuple[Any, Any]:
        """A tensor with an axis for each level, as long as its longest sequence, and a mask that is true for rows."""
        pad = padding.pad if isinstance(self, Value) else padding.pad_array
        return pad(self.values, self.offsets, pad_value)

    def to_lists(self) -> list[Any]:
        return lists.nest(self._data("to_lists"), self.offsets)

    def to_arrow(self) -> Any:
        """A `large_list` for each level, around a `fixed_size_list` for each axis of a row."""
        return arrow.nest(self._data("to_arrow"), self.offsets)

    def _data(self, method: str) -> np.ndarray:
        if isinstance(self, Value):
            raise InputError(f"{method} needs arrays, but this is a graph value. Run the model, and use from_dict.")
        return self.values


class RaggedArray(Ragged):
    """Data. `len` and indexing go by outermost sequences."""

    def _take(self, values: Any, found: Sequence[Any]) -> None:
        self.values = _rows(values)
        self.offsets = leveling.checked(found, len(self.values), _labels(found))

    def __repr__(self) -> str:
        return f"Ragged({self.values!r}, [{', '.join(np.array2string(o, separator=', ') for o in self.offsets)}])"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raise InputError("A Ragged is not one array. Use its values, to_padded(), or to_dict(name) for a session.")

    def __len__(self) -> int:
        return len(self.offsets[0]) - 1

    def __getitem__(self, key: Any) -> Any:
        chosen = self._numbers(key)
        kept, rows = leveling.select(self.offsets, chosen.reshape(-1))
        return with_levels(self.values[rows], kept if chosen.ndim else kept[1:])

    def _numbers(self, key: Any) -> np.ndarray:
        count = len(self)
        if isinstance(key, slice):
            return np.arange(*key.indices(count))
        chosen = np.asarray(None if isinstance(key, tuple) else key)
        if chosen.dtype == bool and chosen.shape == (count,):
            return np.flatnonzero(chosen)
        if chosen.ndim > 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise InputError(
                "A Ragged takes one index, which selects sequences: an integer, a slice, a list, or a mask with an "
                f"entry for each of the {count}. Index its `.values` for the rows."
            )
        for number in chosen[(chosen < -count) | (chosen >= count)][:1]:
            raise IndexError(f"The index is {number}, but there are only {count} sequences.")
        return chosen.astype(np.int64) % max(count, 1)


class RaggedValue(Ragged, Value):
    """What a user holds. Nodes hold only the plain values inside, so no pass or rule ever meets one."""

    def _take(self, values: Any, found: Sequence[Any]) -> None:
        g = next(part.builder for part in (values, *found) if isinstance(part, Value))
        self.values = values if isinstance(values, Value) else g.constant(values)
        vectors = [plain(each) if isinstance(each, Value) else g.constant(leveling.as_vector(each)) for each in found]
        if any(part.builder is not g for part in (self.values, *vectors)):
            raise InputError("Ragged: the values and the offsets belong to different Builders.")
        check_rank("Ragged: values", self.values, 1, or_more=True)
        for label, bounds in zip(_labels(found), vectors, strict=True):
            check_rank(f"{label}: Offsets", bounds, 1)
            if bounds.dtype not in (None, dtypes.INT64):
                raise InputError(f"{label}: Offsets has type {dtypes.show(bounds.dtype)}, but needs int64. Cast it.")
        known = [contents.integers(each) if isinstance(each, Value) else each for each in found]
        if not any(each is None for each in known):
            rows = self.values.shape[0] if self.values.shape else None
            leveling.checked(known, rows if isinstance(rows, int) else None, _labels(found))
        self.offsets = tuple(vectors)

    def __getattr__(self, attribute: str) -> Any:
        if attribute in ("builder", "dtype", "shape", "name", "producer", "known", "container"):
            return getattr(self.values, attribute)
        raise AttributeError(f"'Ragged' object has no attribute {attribute!r}")

    def __repr__(self) -> str:
        count = len(self.offsets)
        return f"Ragged({dtypes.show(self.dtype)}{dims.show(self.shape)}, {count} level{'s' * (count != 1)})"

    def __getitem__(self, key: Any) -> Value:
        first = key[0] if isinstance(key, tuple) and key else key
        if first is not ... and not (isinstance(first, slice) and first == slice(None)):
            raise InputError(
                "Only the axes within a row of a ragged graph value can be indexed, as in x[:, 0]. "
                "Use x.values[...] for rows, or sequence_pool with mode 'first' or 'last'."
            )
        return super().__getitem__(key)


def plain(value: Any) -> Any:
    """The rows of a ragged graph value; anything else as it is."""
    return value.values if isinstance(value, RaggedValue) else value


def with_levels(values: Any, found: Sequence[Any]) -> Any:
    """A Ragged, or the plain values if no level is left."""
    return Ragged(values, list(found)) if found else values


def level_count(levels: Any, least: int) -> int:
    if isinstance(levels, bool) or not isinstance(levels, int | np.integer) or levels < least:
        raise InputError(f"levels is {levels!r}, but must be a whole number, {least} or more.")
    return int(levels)


def _listed(given: Any) -> list[Any]:
    """One vector, or a list of vectors, as the latter."""
    first: Any = given[0] if isinstance(given, list | tuple) and given else None
    return list(given) if isinstance(first, Value | list | tuple | range) or np.ndim(first) else [given]


def _labels(found: Sequence[Any]) -> list[str]:
    return ["Ragged"] if len(found) == 1 else [f"Ragged, level {level}" for level in range(len(found))]


def _converted(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if values.dtype.kind in "US":
        raise InputError(f"The sequences hold text, which is not {dtype.name}. Convert it to numbers.")
    with np.errstate(invalid="ignore"):
        result = values.astype(dtype)
    if dtype.kind in "iub" and (lost := result != values).any():
        raise InputError(f"The sequences hold {values[lost][0]}, which {dtype.name} cannot hold.")
    return result


def _rows(values: Any) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError("The values are not a rectangular array. For nested lists, use Ragged.from_lists.") from None
    check_rank("Ragged: values", array, 1, or_more=True)
    return array
