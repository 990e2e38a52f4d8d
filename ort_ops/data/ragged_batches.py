"""Turns ragged data of any form into the plain tensors that a step takes, and cuts those into batches."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ort_ops.data.ports import Port
from ort_ops.data.spool import DiskArray
from ort_ops.errors import InputError
from ort_ops.ir import dims
from ort_ops.ragged import arrow, levels, lists, names
from ort_ops.ragged.tensor import RaggedArray

Rows = np.ndarray | DiskArray


def tensors(ports: Iterable[Port], given: Mapping[str, Any]) -> dict[str, Rows]:
    """The rows and the checked offsets of these ragged inputs."""
    found: dict[str, Any] = {}
    for port in sorted(ports, key=lambda port: port.leader is not None):
        values, own = _split(port, given)
        if not values.shape:
            raise InputError(f"{port.name!r} is a scalar, but the model needs {dims.show(port.shape)}.")
        if own is None:
            own = _leaders_levels(port, values, found)
        else:
            own = levels.checked(own, values.shape[0], list(map(repr, port.given_levels)))
        found[port.name] = _with_row_shape(values, port)
        for name, mine, bounds in zip(port.levels, port.given_levels, own, strict=True):
            if name != mine:
                _check_alike(port, bounds, found[name])
            found[mine] = bounds
    return found


def _split(port: Port, given: Mapping[str, Any]) -> tuple[Rows, Any]:
    """The rows, and their offsets unless the data holds only rows."""
    data, depth = given[port.name], len(port.levels)
    try:
        if spelled_out := [name for name in port.given_levels if name in given]:
            if len(spelled_out) < depth:
                raise InputError(f"It needs the offsets {', '.join(map(repr, port.given_levels))}, but lacks some.")
            if isinstance(data, RaggedArray):
                raise InputError(f"It has offsets of its own, and {spelled_out[0]!r} too. Leave that out.")
            return _array(data), [_in_memory(given[name]) for name in spelled_out]
        if isinstance(data, RaggedArray):
            if len(data.offsets) != depth:
                raise InputError(f"It has {len(data.offsets)} levels of offsets, but the model takes {depth}.")
            return data.values, data.offsets
        if arrow.is_array(data):
            return arrow.flatten(data, depth)
        if hasattr(data, "shape"):
            data = _array(data)
            if isinstance(data, DiskArray) or (data.dtype != object and data.ndim <= len(port.shape or (0,))):
                return data, None
        return lists.flatten(data, depth)
    except InputError as error:
        raise InputError(f"The ragged input {port.name!r}: {error}") from None


def _array(data: Any) -> Rows:
    try:
        return data if isinstance(data, DiskArray) else np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"Its rows are not a rectangular array. ({error})") from None


def _in_memory(data: Any) -> Any:
    return data[np.arange(data.shape[0])] if isinstance(data, DiskArray) else data


def _leaders_levels(port: Port, values: Rows, found: Mapping[str, Any]) -> list[np.ndarray]:
    if port.leader is None:
        raise InputError(
            f"{port.name!r} is ragged, but the data has only its rows, as {list(values.shape)}. Give a list of "
            f"sequences, an Arrow array or an ort_ops.Ragged, or add {' and '.join(map(repr, port.given_levels))}."
        )
    if values.shape[0] != (rows := found[port.leader].shape[0]):
        raise InputError(
            f"{port.name!r} has {values.shape[0]} rows, but needs one for each of {port.leader!r}, {rows}."
        )
    return [found[names.of_level(port.leader, level)] for level in range(len(port.levels))]


def _with_row_shape(values: Rows, port: Port) -> Rows:
    """Lists that are all empty do not show the shape of a row."""
    if values.shape[0] or not port.shape:
        return values
    sizes = values.shape if len(values.shape) == len(port.shape) else [0] * len(port.shape)
    row = [wanted if isinstance(wanted, int) else size for wanted, size in zip(port.shape, sizes, strict=True)][1:]
    return np.zeros((0, *row), port.dtype)


def _check_alike(port: Port, own: np.ndarray, leaders: np.ndarray) -> None:
    if len(own) != len(leaders):
        raise InputError(f"{port.name!r} has {len(own) - 1} sequences, but {port.leader!r} has {len(leaders) - 1}.")
    for index in np.flatnonzero(own != leaders)[:1] - 1:
        raise InputError(
            f"Sequence {index} has length {own[index + 1] - own[index]} in {port.name!r}, but "
            f"{leaders[index + 1] - leaders[index]} in {port.leader!r}, whose rows it must match."
        )


def count(port: Port, arrays: Mapping[str, Rows]) -> int:
    """How many examples the data holds for an input: its outermost sequences, or else its rows."""
    return arrays[port.levels[0]].shape[0] - 1 if port.levels else arrays[port.name].shape[0]


def take(ports: Collection[Port], arrays: Mapping[str, Any], chosen: np.ndarray) -> dict[str, Any]:
    """These examples alone. A scalar goes into every batch as it is."""
    batch: dict[str, Any] = {}
    rows: dict[tuple[str, ...], np.ndarray] = {(): chosen}
    for port in ports:
        if port.levels not in rows:
            kept, rows[port.levels] = levels.select([arrays[name] for name in port.levels], chosen)
            batch.update(zip(port.levels, kept, strict=True))
        array = arrays[port.name]
        batch[port.name] = array[rows[port.levels]] if array.shape else array
    return batch
