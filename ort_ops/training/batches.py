"""Checks a batch against the step's inputs, and converts it to their types."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ort_ops.errors import InputError, ModelError, nearest
from ort_ops.graph import dims
from ort_ops.training import labels
from ort_ops.training.objective import Target
from ort_ops.training.step import Graph


@dataclass(frozen=True)
class Port:
    """An input of the batch."""

    name: str
    dtype: np.dtype
    shape: dims.Shape | None
    target: Target | None

    @property
    def fixed_rows(self) -> int | None:
        return self.shape[0] if self.shape and isinstance(self.shape[0], int) else None


def cannot_feed(name: str) -> str:
    return f"A Trainer feeds only tensors of numbers, which the input {name!r} is not. Cut off what converts it."


def as_array(name: str, given: Any) -> np.ndarray:
    try:
        return np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name!r} is not a rectangular array. Pad its rows to one length. ({error})") from None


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


class Inputs:
    """The inputs that a batch feeds."""

    def __init__(self, graph: Graph) -> None:
        description = graph.description
        targets = {target.name: target for target in reversed(description.targets)}
        declared = {each.name: ir.serde.deserialize_value_info_proto(each, None) for each in graph.proto.graph.input}
        self.ports: dict[str, Port] = {}
        for name in description.batch:
            value = declared[name]
            if not isinstance(value.type, ir.TensorType) or value.dtype == ir.DataType.STRING:
                raise ModelError(cannot_feed(name))
            sizes = None if value.shape is None else [getattr(size, "value", size) for size in value.shape]
            shape = None if sizes is None else tuple(map(dims.of_input, sizes))
            self.ports[name] = Port(name, value.type.dtype.numpy(), shape, targets.get(name))
        self.unused = description.unused
        self.targets = description.targets
        # The target that class names belong to.
        self.labelled = next((each for each in self.targets if each.kind != "values"), None)

    def by_name(self, given: Any) -> dict[str, Any]:
        """One entry for each input, from a mapping or from a tuple in the inputs' order."""
        expected = ", ".join(map(repr, self.ports))
        if isinstance(given, tuple | list) and len(given) == len(self.ports):
            return dict(zip(self.ports, given, strict=True))
        if not isinstance(given, Mapping):
            found = type(given).__name__ + (f" of {len(given)}" if isinstance(given, tuple | list) else "")
            raise InputError(f"A batch is a dict or tuple of the arrays {expected}, but this is a {found}.")
        missing = [name for name in self.ports if name not in given]
        for name in given:
            if name not in self.ports and name not in self.unused:
                hint = nearest(name, missing) if missing else "Leave it out."
                hint = "Set sample_weight=True on the loss." if name == "sample_weight" and not missing else hint
                raise InputError(f"The data has {name!r}, but the inputs are {expected}. {hint}")
        if missing:
            raise InputError(f"The data lacks {' and '.join(map(repr, missing))}. The inputs are {expected}.")
        return {name: given[name] for name in self.ports}

    def feeds(self, batch: Any, class_names: Sequence[str] | None) -> dict[str, np.ndarray]:
        feeds: dict[str, np.ndarray] = {}
        sizes: dict[dims.Dim, tuple[int, str]] = {}
        for name, given in self.by_name(batch).items():
            port, array = self.ports[name], as_array(name, given)
            if self.labelled is not None and name == self.labelled.name:
                array = labels.encode(array, class_names, self.labelled)
            array = _fitted(converted(array, port.dtype, name), port)
            for wanted, size in zip(port.shape or (), array.shape, strict=False):
                first, owner = sizes.setdefault(wanted, (size, name))
                if size != first:
                    raise InputError(
                        f"{name!r} has shape {list(array.shape)}, so its size {wanted} is {size}, "
                        f"but {owner!r} makes that {first}."
                    )
            feeds[name] = np.array(array, order="C", copy=None)
        return feeds


def _fitted(array: np.ndarray, port: Port) -> np.ndarray:
    if port.shape is None:
        return array
    given = list(array.shape)
    if port.target is not None and array.ndim == 1 and len(port.shape) == 2 and port.shape[1] == 1:
        array = array[:, None]
    elif port.target is not None and len(port.shape) == 1 and array.shape[1:] == (1,):
        array = array[:, 0]
    if not dims.shapes_differ(array.shape, port.shape):
        return array
    hint = ""
    if port.fixed_rows is not None and array.ndim and not dims.shapes_differ(array.shape[1:], port.shape[1:]):
        hint = f" It takes only batches of {port.fixed_rows}; export it with a dynamic first axis for other sizes."
    elif port.target is not None and port.target.kind == "classes" and array.ndim > len(port.shape):
        hint = " Give class numbers, not one-hot rows."
    raise InputError(f"{port.name!r} has shape {given}, but the model needs {dims.show(port.shape)}.{hint}")


def row_count(feeds: Mapping[str, np.ndarray]) -> int:
    return next((len(array) for array in feeds.values() if array.ndim and len(array)), int(not has_no_rows(feeds)))


def has_no_rows(feeds: Mapping[str, np.ndarray]) -> bool:
    lengths = [len(array) for array in feeds.values() if array.ndim]
    return bool(lengths) and not any(lengths)
