"""Deals the columns of a table out to a step's inputs."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from ort_ops.data.batches import Inputs
from ort_ops.data.labels import folded
from ort_ops.data.ports import Port
from ort_ops.data.spool import DiskArray, Spool
from ort_ops.errors import InputError, nearest, some
from ort_ops.ir import dims
from ort_ops.ragged import levels

_FIRST_ROUNDED = 2**53  # from here on, float64 skips integers


class Table(Protocol):
    names: list[str]  # of the columns that hold data

    def chunks(
        self, columns: Sequence[str], may_be_text: str | None, depths: Mapping[str, int]
    ) -> Iterator[dict[str, Any]]:
        """Some rows at a time, as an array for each of these columns. Text comes as objects.

        A column in `depths` comes as a Ragged of so many levels.
        """


def _find(name: str, available: Collection[str]) -> str | None:
    if name in available:
        return name
    alike = [each for each in available if folded(each) == folded(name)]
    return alike[0] if len(alike) == 1 else None


def _require(name: str, available: Sequence[str]) -> str:
    if (found := _find(name, available)) is None:
        raise InputError(f"has no column {name!r}. {nearest(name, available)}")
    return found


def _deal(
    names: Sequence[str], inputs: Inputs, chosen: Mapping[str, Sequence[str]], ignored: Sequence[str]
) -> tuple[dict[str, list[str]], str | None]:
    """The columns of each input, and the input that takes all those left over."""
    dealt = {port: [_require(name, names) for name in wanted] for port, wanted in chosen.items()}
    taken = {*(_require(name, names) for name in ignored), *(name for each in dealt.values() for name in each)}
    left = [name for name in names if name not in taken]
    features = [port for port in inputs.entries.values() if port.target is None and port.name != "sample_weight"]
    for port in inputs.entries.values():
        if port.name not in dealt and [port] != features and (found := _find(port.name, left)) is not None:
            dealt[port.name] = [found]
            left.remove(found)
    unfed = [port for port in inputs.entries.values() if port.name not in dealt]
    for port in unfed:
        if port not in features and (features or len(unfed) > 1):
            raise InputError(
                f"has no column {port.name!r}; it has {some(names, 12)}. "
                "Name the right one with --target, or with ort_ops.DataFile(path, target=...)."
            )
    if len(unfed) > 1:
        raise InputError(f"has no columns named {some(port.name for port in unfed)}, as the model's inputs are.")
    if not unfed:
        return dealt, None
    if not left:
        raise InputError(f"has no column left for the input {unfed[0].name!r}.")
    return {**dealt, unfed[0].name: left}, unfed[0].name


def _depths(dealt: Mapping[str, Sequence[str]], inputs: Inputs) -> dict[str, int]:
    """The number of levels of each column that feeds a ragged input."""
    depths: dict[str, int] = {}
    for name, columns in dealt.items():
        for column in columns:
            if depths.setdefault(column, depth := len(inputs.ports[name].levels)) != depth:
                raise InputError(f"has one column, {column!r}, for inputs with different numbers of levels.")
    return {column: depth for column, depth in depths.items() if depth}


def _joined(parts: Sequence[np.ndarray], port: Port, columns: Sequence[str]) -> np.ndarray:
    """Columns side by side, in the shape of the input."""
    rows = len(parts[0])
    array = parts[0] if len(parts) == 1 else np.concatenate([part.reshape(rows, -1) for part in parts], axis=1)
    if port.shape is None:
        return array
    wanted, width = port.shape[1:], math.prod(array.shape[1:])
    if not dims.shapes_differ(array.shape[1:], wanted):
        return array
    fixed = [size for size in wanted if isinstance(size, int)]
    if port.shape and len(wanted) - len(fixed) == 1 and width % max(math.prod(fixed), 1) == 0:
        return array.reshape(rows, *(size if isinstance(size, int) else -1 for size in wanted))
    if port.shape and len(wanted) == len(fixed) and width == math.prod(fixed):
        return array.reshape(rows, *fixed)
    remedy = "Leave out the others with --ignore, or ort_ops.DataFile(path, ignore=...)."
    raise InputError(
        f"has {width} value{'s' * (width != 1)} a row for {port.name!r}, from {some(columns, 12)}, but the model needs "
        f"{dims.show(port.shape)}. {remedy if width > math.prod(fixed) else 'Is a column missing?'}"
    )


class _Collector:
    """Collects the chunks of one input."""

    def __init__(self, port: Port, columns: Sequence[str]) -> None:
        self._port, self._columns = port, columns
        self._spool, self._has_rows = Spool(), False
        self._levels: list[Sequence[np.ndarray]] = []

    def append(self, chunk: Mapping[str, Any]) -> None:
        parts = [chunk[column] for column in self._columns]
        if self._port.levels:
            for column, part in zip(self._columns, parts, strict=True):
                if not all(map(np.array_equal, part.offsets, parts[0].offsets)):
                    raise InputError(
                        f"has lists of other lengths in column {column!r} than in {self._columns[0]!r}, but both feed "
                        f"{self._port.name!r}. Leave one out with --ignore, or ort_ops.DataFile(path, ignore=...)."
                    )
            self._levels.append(parts[0].offsets)
            parts = [part.values for part in parts]
        if len(parts[0]):
            rows = _joined(parts, self._port, self._columns)
            if self._port.dtype.kind in "iu" and rows.dtype == np.float64 and (abs(rows) >= _FIRST_ROUNDED).any():
                raise InputError(
                    f"has a number near {abs(rows).max():.3g} for {self._port.name!r}, whose last digits would be "
                    "lost. Save it as .npz, or as Parquet with integers in all of that input's columns."
                )
            self._spool.append(rows)
            self._has_rows = True

    def finish(self) -> dict[str, np.ndarray | DiskArray]:
        found = dict(zip(self._port.given_levels, levels.joined(self._levels), strict=True))
        return {self._port.name: self._spool.finish() if self._has_rows else np.zeros(0), **found}


def read(
    table: Table,
    inputs: Inputs,
    chosen: Mapping[str, Sequence[str]],
    ignored: Sequence[str],
    known_columns: list[str] | None,
) -> tuple[dict[str, np.ndarray | DiskArray], list[str] | None]:
    """An array for each input. `known_columns` gives the order in which an earlier table fed the model."""
    if twice := [name for name, count in Counter(table.names).items() if count > 1]:
        raise InputError(f"has two columns named {twice[0]!r}. Rename one.")
    dealt, catch_all = _deal(table.names, inputs, chosen, ignored)
    if catch_all is not None and known_columns is not None:
        available = set(dealt[catch_all])
        matched = [_find(name, available) for name in known_columns]
        if set(matched) != available:
            raise InputError(
                f"has the columns {some(dealt[catch_all], 12)}, but training began with {some(known_columns, 12)}."
            )
        dealt[catch_all] = list(map(str, matched))
    labelled = [] if inputs.labelled is None else dealt[inputs.labelled.name]
    wanted = list(dict.fromkeys(name for columns in dealt.values() for name in columns))
    collectors = [_Collector(inputs.ports[name], columns) for name, columns in dealt.items()]
    depths = _depths(dealt, inputs)
    is_empty = True
    for chunk in table.chunks(wanted, labelled[0] if len(labelled) == 1 else None, depths):
        is_empty = False
        for collector in collectors:
            collector.append(chunk)
    if is_empty:
        raise InputError("has no rows of data.")
    arrays = {name: array for collector in collectors for name, array in collector.finish().items()}
    return arrays, None if catch_all is None else dealt[catch_all]
