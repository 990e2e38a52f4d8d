"""Runs our operators' NumPy references through onnxruntime-extensions.

Its operators have no optional inputs, half types or exact float attributes, and an exception inside
one aborts the process. So floats cross as float64, an omitted input as an empty tensor, and everything
else about the node as one JSON attribute; an exception is kept until the run is over.
"""

import json
import threading
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ort_ops.ir import Graph, Node, Value, dtypes, idioms, rewrite
from ort_ops.ir.operator import Operator, Port, blame
from ort_ops.ir.table import OPERATORS

_DOMAIN = "ai.ort_ops.python"
_caught: dict[int, BaseException] = {}  # by thread; a sequential session runs nodes on its caller's
_registering = threading.Lock()


def take_error() -> BaseException | None:
    """What an operator raised during this thread's last run."""
    return _caught.pop(threading.get_ident(), None)


def _wire_type(port: Port) -> dtypes.DataType:
    return dtypes.INT64 if all(map(dtypes.is_exact, port.allowed(None))) else dtypes.DOUBLE


def _body(operator: Operator) -> Callable[..., tuple[np.ndarray, ...]]:
    types = [_wire_type(port).numpy() for port in operator.outputs]

    def run(*arrays: np.ndarray, node: str) -> tuple[np.ndarray, ...]:
        try:
            name, present, attributes = json.loads(node)
            inputs = [array if given else None for array, given in zip(arrays, present, strict=True)]
            with blame(operator.name, name), np.errstate(all="ignore"):
                operator.check(*inputs, **attributes)
                return tuple(map(np.asarray, operator.reference(*inputs, **attributes), types))
        except BaseException as error:
            _caught.setdefault(threading.get_ident(), error)
            return tuple(np.zeros(0, dtype) for dtype in types)

    return run


@cache
def _register_all() -> str:
    import onnxruntime_extensions as extensions

    types = {dtypes.INT64: extensions.PyCustomOpDef.dt_int64, dtypes.DOUBLE: extensions.PyCustomOpDef.dt_double}
    for operator in OPERATORS.values():
        extensions.onnx_op(
            op_type=f"{_DOMAIN}::{operator.name}",
            inputs=[types[_wire_type(port)] for port in operator.inputs],
            outputs=[types[_wire_type(port)] for port in operator.outputs],
            attrs={"node": extensions.PyCustomOpDef.dt_string},
        )(_body(operator))
    return extensions.get_library_path()


def library_path() -> str:
    """The extensions library, with our operators registered: all at once, as later ones would crash it."""
    with _registering:
        return _register_all()


def _operand(node: Node, port: Port, value: Value | None) -> Value:
    g = node.builder
    if value is None:
        return g.constant([], _wire_type(port))
    if port.types == ("any",):  # only its shape is read, and it may not convert to a number
        return idioms.full(idioms.shape_of(value), 0, g.constant(0, dtypes.DOUBLE))
    return value.astype(_wire_type(port))


def _as_python_node(node: Node) -> Sequence[Value] | None:
    if (operator := node.operator) is None:
        return None
    inputs, attributes = operator.arguments(node)
    description = json.dumps([node.name, [value is not None for value in inputs], attributes])
    operands = [_operand(node, port, value) for port, value in zip(operator.inputs, inputs, strict=True)]
    call = node.builder.node(
        operator.name, operands, {"node": description}, len(operator.outputs), domain=_DOMAIN, name=node.name
    )
    for result, port, output in zip(call.outputs, operator.outputs, node.outputs, strict=True):
        result.dtype, result.shape = _wire_type(port), output.shape
    # A failed operator's empty result would abort the process, were it written straight to a bound output.
    copies = [node.builder.Reshape(result, idioms.shape_of(result), allowzero=1) for result in call.outputs]
    return operator.typed(copies, node.input(0))


def lower(g: Graph) -> None:
    rewrite(g, _as_python_node, in_bodies=True)
