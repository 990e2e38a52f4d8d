"""GELU, SiLU, Relu and softmax, as single nodes and as exporters spell them out."""

import math

import ml_dtypes

from ort_ops.ir import Miss, Node, Results, Value, dtypes, made_by, origin, pattern
from ort_ops.ir.formulas import microsoft, op
from ort_ops.ops.activation import ACTIVATION, GELU_CUBIC, GELU_LINEAR
from ort_ops.ops.row_softmax import ROW_SOFTMAX
from ort_ops.passes import polynomials
from ort_ops.passes.polynomials import Polynomial

_DEEPEST = 5  # nodes from a polynomial's value down to x
_HALF_GATED: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
# By the gate's operator: the function, then the gate's argument and the result in terms of x and the gate.
_SPELLINGS: dict[str, tuple[str, Polynomial, Polynomial]] = {
    "Erf": ("gelu", {(1, 0): math.sqrt(0.5)}, _HALF_GATED),
    "Tanh": ("gelu_tanh", {(1, 0): GELU_LINEAR, (3, 0): GELU_LINEAR * GELU_CUBIC}, _HALF_GATED),
    "Sigmoid": ("silu", {(1, 0): 1}, {(1, 1): 1}),
}


def _activation(node: Node, x: Value, function: str) -> Results:
    return ACTIVATION(x, function=function, name=node.name) if node.output.dtype in dtypes.FLOATS else None


@pattern("GELU", lambda x: op.Gelu(x))
def gelu(node: Node, x: Value) -> Results:
    return _activation(node, x, "gelu_tanh" if node.attribute("approximate") == "tanh" else "gelu")


@pattern("GELU", lambda x: microsoft["Gelu", "BiasGelu", "FastGelu"](x))
def microsoft_gelu(node: Node, x: Value) -> Results:
    bias = node.optional(1)
    return _activation(node, x if bias is None else x + bias, "gelu_tanh" if node.op_type == "FastGelu" else "gelu")


@pattern("SiLU", lambda x: op.Swish(x, alpha=1))
def swish(node: Node, x: Value) -> Results:
    return _activation(node, x, "silu")


@pattern("Relu", lambda x: op.Relu(x))
def relu(node: Node, x: Value) -> Results:
    return _activation(node, x, "relu")


@pattern("softmax", lambda x: op["Softmax", "LogSoftmax"](x))
def softmax(node: Node, x: Value) -> Results:
    if x.dtype not in dtypes.FLOATS or not x.rank or node.attribute("axis") not in (-1, x.rank - 1):
        raise Miss("it is not known to run along the last axis")
    return ROW_SOFTMAX(x, log=int(node.op_type == "LogSoftmax"), name=node.name)


def _operands(node: Node, depth: int) -> list[Value]:
    """What the node's arithmetic reads, down to this depth."""
    found = [origin(node.input(0)), origin(node.input(1))]
    makers = [made_by(value, "Add", "Mul", "Div") for value in found] if depth > 1 else []
    return found + [value for maker in makers if maker is not None for value in _operands(maker, depth - 1)]


def _is_spelled(result: Value, x: Value, gate: Node) -> bool:
    if x.dtype is None or x.rank is None or x.rank != result.rank:  # a constant of one entry can still add axes
        return False
    unknowns, rounding = {x: polynomials.A, gate.output: polynomials.B}, 2 * float(ml_dtypes.finfo(x.dtype.numpy()).eps)
    return all(
        polynomials.is_close(polynomials.read(value, lambda v: unknowns.get(origin(v)), _DEEPEST), wanted, rounding)
        for value, wanted in zip((gate.input(0), result), _SPELLINGS[gate.op_type][1:], strict=True)
    )


@pattern("GELU or SiLU", op["Mul", "Div"]().where(lambda node: node.output.dtype in dtypes.FLOATS))
def spelled_out(node: Node) -> Results:
    operands = _operands(node, 3)
    for gate in filter(None, (made_by(value, *_SPELLINGS) for value in operands)):
        for x in operands:
            if x.dtype in dtypes.FLOATS and _is_spelled(node.output, x, gate):
                return _activation(node, x, _SPELLINGS[gate.op_type][0])
    return None
