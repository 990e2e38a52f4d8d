"""GELU, SiLU, Relu and softmax, as single nodes and as exporters spell them out."""

import math
from collections import defaultdict
from collections.abc import Sequence

import ml_dtypes

from ort_ops.graph import dtypes
from ort_ops.graph.value import Node, Value, origin
from ort_ops.ops.activation import ACTIVATION, GELU_CUBIC, GELU_LINEAR
from ort_ops.ops.row_softmax import ROW_SOFTMAX
from ort_ops.passes.recognise.view import View, made_by, number

# The coefficient of each x^i gate^j, by (i, j).
Polynomial = dict[tuple[int, int], float]

_DEEPEST = 5  # nodes from a polynomial's value down to x
_HALF_GATED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
# By the gate's operator: the function, the gate's argument, and the result.
_SPELLINGS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "Erf": ("gelu", {(1, 0): math.sqrt(0.5)}, _HALF_GATED),
    "Tanh": ("gelu_tanh", {(1, 0): GELU_LINEAR, (3, 0): GELU_LINEAR * GELU_CUBIC}, _HALF_GATED),
    "Sigmoid": ("silu", {(1, 0): 1}, {(1, 1): 1}),
}
_MICROSOFT = {"Gelu": "gelu", "BiasGelu": "gelu", "FastGelu": "gelu_tanh"}


def _polynomial(value: Value, x: Value, gate: Value, depth: int = _DEEPEST) -> Polynomial | None:
    """The value in terms of x and the gate, if it is arithmetic on those and on constants."""
    if (value := origin(value)) is x or value is gate:
        return {(1, 0) if value is x else (0, 1): 1}
    if (constant := number(value)) is not None:
        return {(0, 0): constant}
    if depth == 0 or (node := made_by(value, "Add", "Mul", "Div", "Pow")) is None:
        return None
    if (left := _polynomial(node.input(0), x, gate, depth - 1)) is None:
        return None
    if node.op_type == "Div":
        return {powers: c / divisor for powers, c in left.items()} if (divisor := number(node.input(1))) else None
    if node.op_type == "Pow":
        exponent = number(node.input(1))
        return {(int(exponent), 0): 1} if left == {(1, 0): 1} and exponent in (2, 3) else None
    if (right := _polynomial(node.input(1), x, gate, depth - 1)) is None:
        return None
    if node.op_type == "Add":
        return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in {**left, **right}}
    product: Polynomial = defaultdict(float)
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            product[i + k, j + m] += a * b
    return dict(product)


def _is_close(found: Polynomial | None, wanted: Polynomial, dtype: dtypes.DataType) -> bool:
    """Whether they differ only by the rounding of a few constants."""
    tolerance = 2 * float(ml_dtypes.finfo(dtype.numpy()).eps)
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], c, rel_tol=tolerance) for powers, c in wanted.items())


def _operands(node: Node, depth: int) -> list[Value]:
    """What the node's arithmetic reads, down to this depth."""
    found = [origin(node.input(0)), origin(node.input(1))]
    makers = [made_by(value, "Add", "Mul", "Div") for value in found] if depth > 1 else []
    return found + [value for maker in makers if maker is not None for value in _operands(maker, depth - 1)]


def _spelled_out(node: Node) -> tuple[Value, str] | None:
    result, operands = node.output, _operands(node, 3)
    for gate in filter(None, (made_by(value, *_SPELLINGS) for value in operands)):
        function, argument, whole = _SPELLINGS[gate.op_type]
        for x in operands:
            if (
                x.dtype is not None
                and x.rank is not None
                and x.rank == result.rank  # a constant of one entry can still add axes
                and _is_close(_polynomial(result, x, gate.output), whole, x.dtype)
                and _is_close(_polynomial(gate.input(0), x, gate.output), argument, x.dtype)
            ):
                return x, function
    return None


def _function_of(node: Node) -> tuple[Value, str] | None:
    if node.domain == "com.microsoft" and node.op_type in _MICROSOFT:
        x, bias = node.input(0), node.optional(1)
        return x if bias is None else x + bias, _MICROSOFT[node.op_type]
    if node.domain:
        return None
    if node.op_type == "Gelu":
        return node.input(0), "gelu_tanh" if node.attribute("approximate") == "tanh" else "gelu"
    if node.op_type == "Swish" and node.attribute("alpha") == 1:
        return node.input(0), "silu"
    return _spelled_out(node) if node.op_type in ("Mul", "Div") else None


def smooth_activation(view: View, node: Node) -> Sequence[Value] | None:
    if node.output.dtype not in dtypes.FLOATS or (found := _function_of(node)) is None:
        return None
    return ACTIVATION(found[0], function=found[1], name=node.name)


def relu_or_softmax(view: View, node: Node) -> Sequence[Value] | None:
    """Those that no larger pattern took."""
    if node.domain or node.op_type not in ("Relu", "Softmax", "LogSoftmax") or node.output.dtype not in dtypes.FLOATS:
        return None
    x = node.input(0)
    if node.op_type == "Relu":
        return ACTIVATION(x, function="relu", name=node.name)
    if not x.rank or node.attribute("axis") not in (-1, x.rank - 1):
        return None
    return ROW_SOFTMAX(x, log=int(node.op_type == "LogSoftmax"), name=node.name)
