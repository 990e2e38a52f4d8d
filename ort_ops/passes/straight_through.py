"""Lets gradients cross the places where a quantised model rounds its activations, as adapters further up need.

Rounding has no derivative. The gradient here is that of the same model without it: the straight-through estimate.
"""

from ort_ops.graph import dtypes, idioms
from ort_ops.graph.operator import INTERNAL_DOMAIN
from ort_ops.graph.registry import Gradients, rule
from ort_ops.graph.value import Node, Value
from ort_ops.passes.weights import made_by

_PRODUCT, _ROUNDING = "RoundedProduct", "Rounded"  # these exist only while a graph is differentiated


def _operands(node: Node) -> list[Value | None] | None:
    """Activation, integer matrix, scale, zero point and bias, if this node ends such a product."""
    if node.op_type == "DynamicQuantizeMatMul":
        return [node.optional(index) for index in range(5)]
    if node.op_type != "Mul":
        return None
    for product, scales in (node.inputs, node.inputs[::-1]):
        cast, rescale = made_by(product, "Cast"), made_by(scales, "Mul")
        matmul = cast and made_by(cast.input(0), "MatMulInteger")
        quantiser = matmul and made_by(matmul.input(0), "DynamicQuantizeLinear")
        if rescale and matmul and quantiser and matmul.input(1).rank == 2:
            others = [value for value in rescale.inputs if value not in quantiser.outputs[1:2]]
            if len(others) == 1:
                return [quantiser.input(0), matmul.input(1), others[0], matmul.optional(3), None]
    return None


def straight_through(node: Node) -> list[Value] | None:
    """The node again, with a gradient that skips the rounding; None if it ends no rounding."""
    g, op_type, operands = node.builder, _PRODUCT, _operands(node)
    if node.op_type == "DequantizeLinear" and node.input(1).shape in ((), (1,)):
        quantiser = made_by(node.input(0), "QuantizeLinear")
        op_type, operands = _ROUNDING, None if quantiser is None else [quantiser.input(0), node.input(1)]
    if not operands:
        return None
    same = g.node(node.op_type, node.inputs, node.attributes, domain=node.domain, name=node.name, strict=False).output
    same.dtype, same.shape = node.output.dtype or dtypes.FLOAT, node.output.shape
    return g.alias(op_type, INTERNAL_DOMAIN, operands, {}, node.name, [same]).outputs


@rule(_ROUNDING, INTERNAL_DOMAIN)
def _rounding_gradient(node: Node, dy: Value) -> Gradients:
    # Beyond the integers' range the value is clipped, which is also how quantisers spell Relu.
    return [idioms.masked(dy, abs(node.output - node.input(0)) <= node.input(1) * 0.501)]


@rule(_PRODUCT, INTERNAL_DOMAIN)
def _product_gradient(node: Node, dy: Value) -> Gradients:
    matrix, zero = node.input(1).astype(dy), node.optional(3)
    matrix = (matrix if zero is None else matrix - zero.astype(dy)) * node.input(2)
    # With no entry for the scale or the bias, asking to train them is an error.
    return [dy @ matrix.transpose(1, 0)]
