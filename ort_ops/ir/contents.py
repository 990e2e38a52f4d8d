"""Follows shape arithmetic: which entries of small integer tensors are known before the run.

`Value.known` is an object array whose entries are integers, symbols, or None where nothing is known.
For a small float constant it is a plain array, which only shape inference reads.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from ort_ops import limits
from ort_ops.ir import dims, dtypes, sizes
from ort_ops.ir.dims import Symbol
from ort_ops.ir.value import Node, Value

LARGEST = 64
_FOLLOWED = (dtypes.INT64, dtypes.DataType.INT32, dtypes.BOOL)


def of_constant(array: np.ndarray) -> np.ndarray | None:
    if limits.extent(array.shape) > LARGEST:
        return None
    return array.astype(object) if array.dtype.kind in "iub" else array


def integers(value: Value | None) -> Any:
    """The value as an int or nested lists of them if every entry is known, else None."""
    if value is None or value.known is None or value.known.dtype != object:
        return None
    return value.known.tolist() if all(isinstance(entry, int) for entry in value.known.flat) else None


def entries(value: Value) -> np.ndarray | None:
    """The known entries, or an array of None if only the small shape is known."""
    if value.known is not None and value.known.dtype == object:
        return value.known
    shape = [size for size in value.shape or () if isinstance(size, int)]
    if len(shape) != value.rank or len(shape) > 2 or min(shape, default=0) < 0 or limits.extent(shape) > LARGEST:
        return None
    return np.full(shape, None, dtype=object)


def exact(value: Value | None) -> Any:
    """Like `integers`, but an entry may be a formula in the batch's sizes."""
    if value is None or value.known is None or value.known.dtype != object:
        return None
    return value.known.tolist() if sizes.are_exact(value.known.flat) else None


def _pointwise(on_integers: Callable[..., Any], on_symbols: Callable[..., Any] = lambda *_: None) -> Any:
    def entry(*operands: Any) -> Any:
        if any(operand is None for operand in operands):
            return None
        return (on_integers if sizes.are_exact(operands) else on_symbols)(*operands)

    return lambda node, *arrays: np.frompyfunc(entry, len(arrays), 1)(*arrays)


def _is_size(entry: Any) -> bool:
    return isinstance(entry, Symbol) or entry >= 0


def _equal_symbols(a: Any, b: Any) -> bool | None:
    return True if a == b else None if _is_size(a) and _is_size(b) else False


def _whole(array: np.ndarray) -> np.ndarray:
    return array.astype(np.int64)  # raises TypeError unless every entry is known


def _slice(node: Node, data: np.ndarray, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> np.ndarray:
    key = [slice(None)] * data.ndim
    for position, axis in enumerate(range(len(starts)) if axes is None else _whole(axes)):
        step = 1 if steps is None else _whole(steps)[position]
        key[axis] = slice(_whole(starts)[position], _whole(ends)[position], step)
    return data[tuple(key)]


def _cast(node: Node, data: np.ndarray) -> Any:
    if node.output.dtype == dtypes.BOOL:
        return _pointwise(lambda entry: not sizes.same(entry, 0))(node, data)
    return _pointwise(lambda entry: +entry if abs(entry) < 2**31 else None, lambda symbol: symbol)(node, data)


def _reshaped(node: Node, data: np.ndarray, *_: Any) -> np.ndarray:
    return data.reshape(_whole(np.array(node.output.shape, dtype=object)))


def _range(node: Node, *bounds: np.ndarray) -> np.ndarray:
    return np.array(range(*(bound.item() for bound in bounds)), dtype=object)


def _scatter(node: Node, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray | None:
    result = data.copy()
    result[_whole(indices)] = updates
    return result if data.ndim == 1 and node.attribute("reduction") == "none" else None


def _where(node: Node, *arrays: np.ndarray) -> Any:
    return np.frompyfunc(lambda chosen, a, b: None if chosen is None else a if chosen else b, 3, 1)(*arrays)


_RULES: dict[str, Callable[..., Any]] = {
    "Add": _pointwise(operator.add, lambda a, b: a if b == 0 else b if a == 0 else None),
    "Sub": _pointwise(operator.sub, lambda a, b: a if b == 0 else 0 if a == b else None),
    "Mul": _pointwise(operator.mul, lambda a, b: dims.product([a, b]) if _is_size(a) and _is_size(b) else None),
    "Div": _pointwise(
        lambda a, b: abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1), lambda a, b: dims.quotient([a], [b])
    ),
    "Mod": lambda node, a, b: None if node.attribute("fmod") else _pointwise(operator.mod)(node, a, b),
    "Neg": _pointwise(operator.neg),
    "Abs": _pointwise(abs, lambda symbol: symbol),
    "Max": _pointwise(lambda *operands: reduce(sizes.larger, operands)),
    "Min": _pointwise(lambda *operands: reduce(sizes.smaller, operands)),
    "Equal": _pointwise(sizes.same, _equal_symbols),
    "Less": _pointwise(operator.lt),
    "Greater": _pointwise(operator.gt),
    "LessOrEqual": _pointwise(operator.le),
    "GreaterOrEqual": _pointwise(operator.ge),
    "Not": _pointwise(operator.not_),
    "And": _pointwise(operator.and_),
    "Or": _pointwise(operator.or_),
    "Where": _where,
    "Cast": _cast,
    "Identity": lambda node, data: data,
    "Reshape": _reshaped,
    "Squeeze": _reshaped,
    "Unsqueeze": _reshaped,
    "Transpose": lambda node, data: data.transpose(node.attribute("perm")),
    "Concat": lambda node, *parts: np.concatenate(parts, axis=node.attribute("axis")),
    "Gather": lambda node, data, indices: np.take(data, _whole(indices), axis=node.attribute("axis")),
    "Slice": _slice,
    "ScatterElements": _scatter,
    "Range": _range,
    "Expand": lambda node, data, shape: np.broadcast_to(data, _whole(np.array(node.output.shape, dtype=object))),
    "ConstantOfShape": lambda node, shape: np.full(_whole(shape), node.attribute("value").numpy().item(), dtype=object),
    "ReduceProd": lambda node, data, *_: (
        np.full([1] * (node.output.rank or 0), dims.product(data.flat), dtype=object)
        if data.ndim == 1 and not node.attribute("noop_with_empty_axes") and all(map(_is_size, data))
        else None
    ),
    "ReduceSum": lambda node, data, *_: (
        np.full([1] * (node.output.rank or 0), sum(data.flat), dtype=object)
        if data.ndim == 1 and not node.attribute("noop_with_empty_axes")
        else None
    ),
}


def follow(node: Node) -> np.ndarray | None:
    """The known entries of the node's first output, whose type and shape are already inferred."""
    if node.domain or node.output.dtype not in _FOLLOWED or entries(node.output) is None:
        return None
    if node.op_type in ("Shape", "Size"):
        shape = node.input(0).shape
        if shape is None:
            return None
        part = shape[node.attribute("start") : node.attribute("end")]
        return np.array(part if node.op_type == "Shape" else dims.product(shape), dtype=object)
    given = [value for value in node.inputs if value is not None]
    if node.op_type not in _RULES or any(entries(value) is None for value in given):
        return None
    try:
        result = _RULES[node.op_type](node, *(None if value is None else entries(value) for value in node.inputs))
    except (TypeError, ValueError, IndexError, ZeroDivisionError, OverflowError):
        return None  # an operand is not fully known, or the node will fail when it runs
    known = np.asarray(result, dtype=object)
    if any(isinstance(entry, int) and not -(2**63) <= entry < 2**63 for entry in known.flat):
        return None  # it wraps around at run time, where Python's integers would grow without end
    return known if known.shape == node.output.shape else None
