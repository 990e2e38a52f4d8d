"""Infers the types and shapes of a standard node's outputs as the node is added.

ONNX's own inference does most operators. Those here are either very frequent, or ones where ONNX
loses a symbol that a gradient needs in order to prove that nothing was broadcast.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnx_ir

from ort_ops.ir import contents, dims, dtypes, exact_shapes, type_protos, window_sizes
from ort_ops.ir.dims import Dim, Shape, Symbol
from ort_ops.ir.table import Kind
from ort_ops.ir.value import Node, Value

_KEEP_RANK = {"Pad", "Resize", "Split", "Tile", "TopK", "CenterCropPad", "Concat", "Transpose"}
_READ_FLOAT_CONSTANTS = {"Resize", "OneHot"}


def _sizes(vector: Value) -> list[Dim | None] | None:
    entries = contents.entries(vector)
    return None if entries is None or entries.ndim != 1 else list(entries)


def _filled(sizes: list[Dim | None] | None) -> Shape | None:
    return None if sizes is None else tuple(dims.fresh() if size is None else size for size in sizes)


def _reshape(node: Node) -> Shape | None:
    before, sizes = node.input(0).shape, _sizes(node.input(1))
    if sizes is None:
        return None
    if not node.attribute("allowzero"):
        sizes = [
            size if size != 0 else before[axis] if before and axis < len(before) else None
            for axis, size in enumerate(sizes)
        ]
    open_axes = [axis for axis, size in enumerate(sizes) if size is None or size == -1]
    given = [size for size in sizes if size is not None and size != -1]
    if before is not None and not open_axes and dims.differ(dims.product(before), dims.product(given)):
        raise ValueError(f"the element count does not fit the shape {dims.show(given)}")
    for axis in open_axes:
        sizes[axis] = dims.quotient(before, given) if before is not None and len(open_axes) == 1 else None
    return _filled(sizes)


def _matmul(node: Node) -> Shape | None:
    a, b = node.input(0).shape, node.input(1).shape
    if a is None or b is None:
        return None
    if not a or not b or dims.differ(a[-1], b[-min(len(b), 2)]):
        raise ValueError("the inner dimensions must be equal")
    return (*(dims.broadcast(a[:-2], b[:-2]) or ()), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _sliced(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
        if step < 0 and start < -size:
            return dims.fresh()  # ONNX clamps this start to 0, Python to "before the first"
        return len(range(size)[start:end:step])
    if start == 0 and step == 1 and (end == size or (isinstance(end, int) and end >= 2**31 - 1)):
        return size
    if start == 0 and step == 1 and isinstance(end, Symbol) and isinstance(size, int) and size > 0:
        return dims.at_most(end, size)
    return dims.fresh()


def _slice(node: Node) -> Shape | None:
    shape, starts, ends = node.input(0).shape, _sizes(node.input(1)), _sizes(node.input(2))
    if shape is None:
        return None
    axes: Any = contents.integers(node.optional(3)) if node.optional(3) is not None else starts and range(len(starts))
    if axes is None or starts is None or ends is None:
        return dims.unknown(len(shape))
    steps = _sizes(node.input(4)) if node.optional(4) is not None else [1] * len(starts)
    result = list(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps or [None] * len(starts), strict=True):
        result[axis] = _sliced(shape[axis], start, end, step)
    return tuple(result)


def _flatten(node: Node) -> Shape:
    shape, axis = node.input(0).shape, node.attribute("axis")
    return dims.unknown(2) if shape is None else (dims.product(shape[:axis]), dims.product(shape[axis:]))


def _range(node: Node) -> Shape:
    start, limit, step = (None if (known := node.input(i).known) is None else known.item() for i in range(3))
    if start == 0 and step == 1 and isinstance(limit, Symbol):
        return (limit,)
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int):
        return (len(range(start, limit, step)),)
    return dims.unknown(1)


# Operators whose output has the type of their first input.
_SHAPE_RULES: dict[str, Callable[[Node], Shape | None]] = {
    "Reshape": _reshape,
    "MatMul": _matmul,
    "Slice": _slice,
    "Flatten": _flatten,
    "Range": _range,
    "Expand": lambda node: dims.broadcast(node.input(0).shape, _filled(_sizes(node.input(1)))),
    "Pow": lambda node: dims.broadcast(node.input(0).shape, node.input(1).shape),
}


def _common_type(values: list[Value]) -> dtypes.DataType | None:
    found = {value.dtype for value in values} - {None}
    if len(found) > 1:
        raise ValueError("the types must be equal; convert one with astype")
    return found.pop() if found else None


def _as_tensor(value: Value) -> np.ndarray | None:
    if value.known is None or value.dtype is None or (value.known.dtype == object and contents.integers(value) is None):
        return None
    return value.known.astype(value.dtype.numpy())


def _ask_onnx(node: Node, schema: onnx.defs.OpSchema) -> None:
    given = {f"in{index}": value for index, value in enumerate(node.inputs) if value is not None}
    if any(value.dtype is None and value.container is None for value in given.values()):
        return
    data = {
        name: array
        for name, value in given.items()
        if (dtypes.is_exact(value.dtype) or node.op_type in _READ_FLOAT_CONSTANTS)
        and (array := _as_tensor(value)) is not None
    }
    key = (
        node.op_type,
        node.domain,
        len(node.outputs),
        repr([(name, attribute.value) for name, attribute in node.attributes.items()]),
        tuple((name, value.dtype, value.shape, str(value.container)) for name, value in given.items()),
        tuple((name, array.tobytes()) for name, array in data.items()),
    )
    cache = node.builder.inferred
    if key not in cache:
        proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain)
        proto.input.extend("" if value is None else f"in{index}" for index, value in enumerate(node.inputs))
        proto.output.extend(f"out{index}" for index in range(len(node.outputs)))
        proto.attribute.extend(map(onnx_ir.serde.serialize_attribute, node.attributes.values()))
        try:
            cache[key] = onnx.shape_inference.infer_node_outputs(
                schema,
                proto,
                {name: type_protos.write(value) for name, value in given.items()},
                {name: onnx.numpy_helper.from_array(array) for name, array in data.items()},
                opset_imports=[onnx.helper.make_opsetid(*entry) for entry in node.builder.opsets.items()],
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError) as error:
            raise ValueError(str(error)) from None
    symbols = {dim.name: dim for value in given.values() for dim in value.shape or () if isinstance(dim, Symbol)}
    for index, output in enumerate(node.outputs):
        if (found := cache[key].get(f"out{index}")) is not None:
            type_protos.read(found, output, lambda name: symbols.get(name) or dims.fresh())


def _rank_despite_unknown_operands(node: Node) -> int | None:
    rank = node.input(0).rank
    is_reduction = node.traits.kind is Kind.REDUCTION
    if rank is None or node.op_type in _KEEP_RANK or (is_reduction and node.attribute("keepdims")):
        return rank
    if node.op_type in ("Squeeze", "Unsqueeze") or is_reduction:
        axes = node.optional(1)
        if axes is not None and (sizes := _sizes(axes)):
            return rank + len(sizes) if node.op_type == "Unsqueeze" else rank - len(sizes)
    return None


def _infer_other(node: Node, schema: onnx.defs.OpSchema) -> None:
    if node.op_type == "STFT":
        node.attributes.setdefault("onesided", onnx_ir.AttrInt64("onesided", 1))  # ONNX 1.23 infers as if it were 0
    _ask_onnx(node, schema)
    if node.domain or node.optional(0) is None:
        return
    output = node.output
    if node.op_type == "ConstantOfShape":
        output.shape = _filled(_sizes(node.input(0)))
    elif output.shape is None and (rank := _rank_despite_unknown_operands(node)) is not None:
        for each in node.outputs:
            each.shape = dims.unknown(rank)
    elif window_sizes.are_disputed(node) and output.shape and (rank := node.input(0).rank):
        shape = (*output.shape[:2], *window_sizes.computed(node, rank - 2))
        node.misinferred = dims.shapes_differ(shape, output.shape)
        for each in node.outputs:
            each.shape = shape


def infer(node: Node, schema: onnx.defs.OpSchema) -> None:
    """Fill in the node's outputs; raises ValueError where its inputs provably do not fit."""
    op_type, output, traits = "" if node.domain else node.op_type, node.output, node.traits
    given = [value for value in node.inputs if value is not None]
    if exact_shapes.infer(node):
        pass
    elif traits.result and not traits.broadcasts:
        output.dtype, output.shape, output.container = given[0].dtype, given[0].shape, given[0].container
    elif traits.result:
        common = _common_type(given[1:] if op_type == "Where" else given)
        output.dtype = dtypes.BOOL if traits.result == "bool" else common
        output.shape = dims.broadcast(*(value.shape for value in given))
    elif op_type in _SHAPE_RULES:
        output.dtype = _common_type(given) if op_type == "MatMul" else given[0].dtype
        output.shape = _SHAPE_RULES[op_type](node)
    elif traits.kind is Kind.CAST:
        output.dtype = dtypes.DataType(node.attribute("to")) if op_type == "Cast" else given[1].dtype
        output.shape = given[0].shape
    elif op_type == "Shape":
        shape = given[0].shape
        output.dtype = dtypes.INT64
        output.shape = (dims.fresh() if shape is None else len(shape[node.attribute("start") : node.attribute("end")]),)
    elif op_type == "Size":
        output.dtype, output.shape = dtypes.INT64, ()
    else:
        _infer_other(node, schema)
    output.known = contents.follow(node)
