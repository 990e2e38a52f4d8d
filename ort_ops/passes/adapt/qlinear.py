"""What each integer operator computes, in real numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ort_ops.errors import ModelError
from ort_ops.ir import Node, Value, idioms

if TYPE_CHECKING:
    from ort_ops.passes.adapt.quantised import Simulation

# Each gives the real result of an integer operator, and where the output's scale is among the inputs.
Simulated = Callable[["Simulation", Node], tuple[Value, int]]


def _float_node(simulation: Simulation, node: Node, op_type: str, *inputs: Value | None) -> Value:
    attributes = {name: each for name, each in node.attributes.items() if name not in ("channels_last", "opset")}
    x, *others = inputs
    if not node.attribute("channels_last") or x is None:
        return simulation.g.node(op_type, inputs, attributes, name=node.name).output
    rank = idioms.static_rank(x)
    y = simulation.g.node(op_type, [x.transpose(0, rank - 1, *range(1, rank - 1)), *others], attributes).output
    return y.transpose(0, *range(2, rank), 1)


def _bias(simulation: Simulation, node: Node, index: int, factor: float = 1.0) -> Value | None:
    if (bias := node.optional(index)) is None:
        return None
    first, second = (simulation.stored(node.input(each)) for each in (1, 4))
    if first is None or second is None:
        raise ModelError(f"`qat` needs the scales of {node} to be stored. Quantise it statically.")
    return simulation.real(node, bias, (first * second * factor).astype(np.float32).squeeze(), np.zeros((), np.float32))


def _layer(op_type: str, weight_axis: Callable[[Node], int]) -> Simulated:
    def simulated(simulation: Simulation, node: Node) -> tuple[Value, int]:
        x, w = simulation.dequantise(node, 0), simulation.dequantise(node, 3, weight_axis(node))
        if op_type == "Gemm":
            return _float_node(
                simulation, node, op_type, x, w, _bias(simulation, node, 6, node.attribute("alpha", 1.0))
            ), 7
        return _float_node(simulation, node, op_type, x, w, _bias(simulation, node, 8)), 6

    return simulated


def _unary(op_type: str) -> Simulated:
    return lambda simulation, node: (_float_node(simulation, node, op_type, simulation.dequantise(node, 0)), 3)


def _softmax(simulation: Simulation, node: Node) -> tuple[Value, int]:
    g, x, axis = simulation.g, simulation.dequantise(node, 0), node.attribute("axis", -1)
    if node.attribute("opset", 13) >= 13 or axis in (-1, (x.rank or 0) - 1):
        return g.Softmax(x, axis=axis), 3
    return idioms.reshape_like(g.Softmax(g.Flatten(x, axis=axis), axis=1), x), 3


def _concat(simulation: Simulation, node: Node) -> tuple[Value, int]:
    parts = (simulation.dequantise(node, first) for first in range(2, len(node.inputs), 3))
    return _float_node(simulation, node, "Concat", *parts), 0


def _where(simulation: Simulation, node: Node) -> tuple[Value, int]:
    return simulation.g.Where(simulation.exact(node.input(0)), *(simulation.dequantise(node, at) for at in (1, 4))), 7


OPERATORS: dict[str, Simulated] = {
    **{f"QLinear{name}": _layer(name, lambda node: 1) for name in ("Add", "Mul", "ConvTranspose")},
    **{f"QLinear{name}": _unary(name) for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")},
    "QGemm": _layer("Gemm", lambda node: 1 - node.attribute("transB", 0)),
    "QLinearConcat": _concat,
    "QLinearConv": _layer("Conv", lambda node: 0),
    "QLinearMatMul": _layer("MatMul", lambda node: -1),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
}
