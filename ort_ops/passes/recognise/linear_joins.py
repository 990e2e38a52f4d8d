"""Reshapes a Linear's work to suit the operator that reads its result."""

from ort_ops.ir import Node, Results, Value, idioms, only_reader, origin, pattern
from ort_ops.ir.formulas import ours
from ort_ops.ops.linear import made_by_linear, rebuilt

_ALIGNED_COLUMNS = 64
_FEWEST_CLASSES = 1024  # below which the products are too small for alignment to matter


def _own_product(reader: Node, value: Value | None) -> Node | None:
    """The plain Linear that makes `value` for `reader` alone."""
    node = made_by_linear(value)
    if value is None or node is None or only_reader(value) is not reader:
        return None
    is_plain = node.optional(3) is None and not node.attribute("padding")
    return node if is_plain and value.shape and isinstance(value.shape[-1], int) else None


@pattern("packed projections", ours.FusedAttention())
def packed_projections(node: Node) -> Results:
    """Self-attention's queries, keys and values as one product."""
    products = [found for index in range(3) if (found := _own_product(node, node.optional(index)))]
    forms = {
        (origin(p.input(0)), p.input(1).shape, p.attribute("transposed"), p.attribute("skipped")) for p in products
    }
    if len(products) < 3 or len(forms) > 1:
        return None
    g, first, biases = node.builder, products[0], [product.optional(2) for product in products]
    weight = g.Concat(*(product.input(1) for product in products), axis=0 if first.attribute("transposed") else 1)
    given = [bias for bias in biases if bias is not None]
    bias = g.Concat(*(idioms.zeros_like(given[0]) if b is None else b for b in biases), axis=0) if given else None
    inputs = [rebuilt(first, weight=weight, bias=bias), None, None, *node.inputs[3:]]
    return g.node(node.op_type, inputs, node.attributes, domain=node.domain, name=node.name).outputs


@pattern("padded logits", ours.CrossEntropy(classes=0))
def padded_logits(node: Node) -> Results:
    """Rows of logits padded to an aligned length, without which a GPU's fastest products cannot be used."""
    product, classes = _own_product(node, node.input(0)), (node.input(0).shape or (0,))[-1]
    if product is None or not isinstance(classes, int) or classes < _FEWEST_CLASSES or classes % _ALIGNED_COLUMNS == 0:
        return None
    inputs = [rebuilt(product, padding=-classes % _ALIGNED_COLUMNS), *node.inputs[1:]]
    attributes = {**node.attributes, "classes": classes}
    return node.builder.node(node.op_type, inputs, attributes, domain=node.domain, name=node.name).outputs
