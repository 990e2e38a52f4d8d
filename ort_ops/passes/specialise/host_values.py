"""Small values that follow from sizes and constants by floating-point arithmetic, such as the scales of a Resize."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops.ir import Node, Value, contents, sizes
from ort_ops.ir.sizes import Exact, Size

Evaluate = Callable[[Exact], int]
_DEEPEST = 24
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Ceil": np.ceil,
    "Div": np.divide,
    "Floor": np.floor,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "Round": np.rint,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    **dict.fromkeys(("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"), lambda x, *_: x),
}


@dataclass(frozen=True)
class Recipe:
    """How to compute a value on the host."""

    sizes: tuple[Size, ...]  # that it depends on
    array: Callable[[Evaluate], np.ndarray]

    def at(self, values: Iterable[int]) -> np.ndarray:
        """For these values of `sizes`."""
        return self.array(lookup(self.sizes, values))


def lookup(formulas: Iterable[Size], values: Iterable[int]) -> Evaluate:
    table: dict[Any, Any] = dict(zip(formulas, values, strict=True))
    return lambda size: table.get(size, size)


def formulas_in(entries: Iterable[object]) -> tuple[Size, ...]:
    return tuple(dict.fromkeys(entry for entry in entries if isinstance(entry, Size)))


def _function(node: Node) -> Callable[..., Any] | None:
    if node.is_a("Concat"):
        return lambda *parts: np.concatenate(parts, node.attribute("axis"))
    if node.is_a("Gather"):
        return lambda data, indices: np.take(data, indices, node.attribute("axis"))
    is_float = node.output.dtype is not None and node.output.dtype.is_floating_point()
    fits = not node.domain and (is_float or node.is_a("Cast")) and len(node.inputs) <= 2
    return _ARITHMETIC.get(node.op_type) if fits else None


def recipe(value: Value, budget: list[int] | None = None) -> Recipe | None:
    """None if the value depends on data, or on too much arithmetic."""
    shape: Any = value.shape
    known, node, budget = value.known, value.producer, budget or [_DEEPEST]
    if value.dtype is None or shape is None:
        return None
    dtype = value.dtype.numpy()
    if known is not None and known.dtype != object:
        return Recipe((), lambda evaluate: known)
    if known is not None and sizes.are_exact(known.flat):
        entries = list(known.flat)
        return Recipe(
            formulas_in(entries), lambda evaluate: np.array([*map(evaluate, entries)], dtype).reshape(known.shape)
        )
    budget[0] -= 1
    if budget[0] < 0 or node is None or contents.entries(value) is None or (function := _function(node)) is None:
        return None
    parts = []
    for index in range(len(node.inputs)):
        if (part := recipe(node.input(index), budget)) is None:
            return None
        parts.append(part)

    def array(evaluate: Evaluate) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(function(*(part.array(evaluate) for part in parts))).astype(dtype).reshape(shape)

    return Recipe(formulas_in(size for part in parts for size in part.sizes), array)
