"""Lets gradients cross the places where a quantised model rounds its activations, as adapters further up need.

Rounding has no derivative. The gradient here is that of the same model without it: the straight-through estimate.
"""

from ort_ops.autodiff import engine
from ort_ops.ir import INTERNAL_DOMAIN, Gradients, Node, Results, Value, dtypes, first_of, idioms, pattern, rule
from ort_ops.ir.formulas import Formula, formula, microsoft, op

# These exist only while a graph is differentiated.
_PRODUCT, _ROUNDING, _ROUND = "RoundedProduct", "Rounded", "RoundStraightThrough"


def _spanned(node: Node, op_type: str, *operands: Value | None) -> Results:
    """The node again, with a gradient that goes straight to these operands."""
    g = node.builder
    same = g.node(node.op_type, node.inputs, node.attributes, domain=node.domain, name=node.name, strict=False).output
    same.dtype, same.shape = node.output.dtype or dtypes.FLOAT, node.output.shape
    return g.alias(op_type, INTERNAL_DOMAIN, list(operands), {}, node.name, [same]).outputs


@pattern("a rounded product", microsoft.DynamicQuantizeMatMul())
def _fused_product(node: Node) -> Results:
    return _spanned(node, _PRODUCT, *map(node.optional, range(5)))


_INTEGER_PRODUCT = formula(lambda x, w: op.MatMulInteger(op.DynamicQuantizeLinear(x).named("quantiser"), w))


@pattern("a rounded product", lambda x_scale, scale: op.Cast(_INTEGER_PRODUCT.named("product")) * (x_scale * scale))
def _product(node: Node, x: Value, w: Value, x_scale: Value, scale: Value, quantiser: Node, product: Node) -> Results:
    fits = w.rank == 2 and x_scale in quantiser.outputs[1:2] and scale is not x_scale
    return _spanned(node, _PRODUCT, x, w, scale, product.optional(3), None) if fits else None


def _round_trip(x: Formula, scale: Formula) -> Formula:
    quantised = op.QuantizeLinear(x) | microsoft.QuantizeLinear(x)
    return op.DequantizeLinear(quantised, scale) | microsoft.DequantizeLinear(quantised, scale)


@pattern("rounding", _round_trip)
def _rounding(node: Node, x: Value, scale: Value) -> Results:
    return _spanned(node, _ROUNDING, x, scale) if scale.shape in ((), (1,)) and not engine.crosses_rounding() else None


straight_through = first_of(_fused_product, _product, _rounding)


def rounded(x: Value) -> Value:
    return x.builder.alias(_ROUND, INTERNAL_DOMAIN, [x], {}, None, [x.builder.Round(x)]).output


@rule(_ROUND, INTERNAL_DOMAIN)
def _round_gradient(node: Node, dy: Value) -> Gradients:
    return [dy]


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
