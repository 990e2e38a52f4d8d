"""Products with a matrix, and the bias and reshapes around them, as Linear."""

from collections.abc import Sequence
from typing import Any

from ort_ops.graph import dtypes
from ort_ops.graph.operator import INTERNAL_DOMAIN
from ort_ops.graph.value import Node, Value
from ort_ops.ops.linear import LINEAR
from ort_ops.passes.recognise.view import View, made_by


def made_by_linear(value: Value | None) -> Node | None:
    return made_by(value, "Linear", domain=INTERNAL_DOMAIN)


def rebuilt(node: Node, **changes: Any) -> Value:
    """A twin of a Linear node, with other inputs (x, weight, bias, addend) or attributes."""
    inputs, attributes = LINEAR.arguments(node)
    inputs = [changes.pop(port.name.lower(), value) for port, value in zip(LINEAR.inputs, inputs, strict=True)]
    return LINEAR(*inputs, name=node.name, **attributes | changes)[0]


def linear(view: View, node: Node) -> Sequence[Value] | None:
    match = None if node.domain else _MATCHERS.get(node.op_type)
    found = match(view, node) if match else None
    return None if found is None else [found]


def _product(view: View, node: Node) -> Value | None:
    x, weight, bias = node.input(0), node.input(1), node.optional(2)
    if not x.rank or weight.rank != 2 or x.dtype not in dtypes.FLOATS:
        return None
    if node.op_type == "Gemm" and (node.attribute("transA") or node.attribute("alpha") != 1):
        return None
    transposed = bool(node.attribute("transB"))
    if bias is not None and not (node.attribute("beta") == 1 and _is_bias(bias, node.output)):
        return None
    while (turn := made_by(weight, "Transpose")) and turn.attribute("perm") in (None, [1, 0]):
        weight, transposed = turn.input(0), not transposed
    return LINEAR(x, weight, _as_bias(bias), name=node.name, transposed=int(transposed))[0]


def _is_bias(value: Value, y: Value) -> bool:
    """Whether adding it gives each column of `y` one number, and leaves the shape alone."""
    if not value.shape or not y.shape or len(value.shape) > len(y.shape):
        return False
    return isinstance(y.shape[-1], int) and value.shape == (*[1] * (len(value.shape) - 1), y.shape[-1])


def _as_bias(value: Value | None) -> Value | None:
    return value if value is None or value.rank == 1 else value.reshape(-1)


def _with_bias(view: View, node: Node) -> Value | None:
    for y, bias in (node.inputs, node.inputs[::-1]):
        assert y is not None and bias is not None
        product = made_by_linear(y)
        has_room = product is not None and product.optional(2) is None and not product.attribute("padding")
        if product and has_room and view.only_reader(y) is node and _is_bias(bias, y):
            return rebuilt(product, bias=_as_bias(bias))
    return None


def _without_reshapes(view: View, node: Node) -> Value | None:
    """Rows are flattened for a Gemm, and restored after it."""
    product = made_by_linear(node.input(0))
    if product is None or product.optional(3) is not None or view.only_reader(node.input(0)) is not node:
        return None
    if (flatten := made_by(product.input(0), "Reshape", "Flatten")) is None:
        return None
    before, flat, y, after = (each.shape for each in (flatten.input(0), flatten.output, product.output, node.output))
    if not (before and flat and y and after) or before[-1] != flat[-1] or after != (*before[:-1], y[-1]):
        return None
    return rebuilt(product, x=flatten.input(0))


_MATCHERS = {"MatMul": _product, "Gemm": _product, "Add": _with_bias, "Reshape": _without_reshapes}
