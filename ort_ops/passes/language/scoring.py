"""The loss of chosen tokens, computed so that the other tokens cost nothing and the logits never exist whole."""

from collections.abc import Mapping
from typing import Any

from ort_ops.ir import Kind, Node, Value, control, idioms, live_nodes, made_by, origin
from ort_ops.ir.formulas import behind, formula, op
from ort_ops.ir.queries import is_plain, number
from ort_ops.ir.value import content_reads
from ort_ops.ops.linear_cross_entropy import LINEAR_CROSS_ENTROPY, value_scores

_CAPPED = formula(lambda x, inner, outer: op.Tanh(x / behind(number, inner)) * behind(number, outer))
_SCALED = formula(lambda x, factor: x * behind(number, factor))
_SHIFTED = formula(lambda product, bias: product + bias)


def _works_by_token(node: Node, per_token: list[Value]) -> bool:
    """Whether each token's result comes from that token's entries of these operands, and from weights."""
    if not is_plain(node) or any(x.rank != 3 or x.shape[:2] != per_token[0].shape[:2] for x in per_token):  # type: ignore[index]
        return False
    if node.traits.kind in (Kind.ELEMENTWISE, Kind.CAST) or node.op_type in ("Identity", "RowNorm"):
        return all((x.rank or 0) < 2 for x in node.inputs if x is not None and x not in per_token)
    is_norm = node.traits.kind is Kind.ALONG_AXIS and node.traits.parameters and node.attribute("axis", -1) in (-1, 2)
    return per_token == node.inputs[:1] and bool(is_norm or (node.is_a("MatMul") and node.input(1).rank == 2))


def rows_of(logits: Value, chosen: Value | None) -> Value:
    """These of the flattened tokens, or all. The choice is made as early as the nodes before the logits allow."""
    g = logits.builder
    nodes, varying = live_nodes(g.nodes, [logits])[0], {x for x in g.inputs.values() if x not in g.initializers}
    for node in nodes:
        if not varying.isdisjoint(node.reads):
            varying.update(node.outputs)
    moved, needed_whole = [], set[Value | None]()
    for node in reversed(nodes):
        per_token = [x for x in node.inputs if x is not None and x in varying]
        if per_token and needed_whole.isdisjoint(node.outputs) and _works_by_token(node, per_token):
            moved.append(node)
        else:
            needed_whole.update(content_reads(node))
    rows: dict[Value, Value] = {}

    def picked(value: Value) -> Value:
        if value not in rows:
            flat = value.reshape(idioms.product(idioms.shape_of(value, 0, 2)), idioms.size_of(value, 2))
            rows[value] = flat if chosen is None else flat[chosen]
        return rows[value]

    for node in reversed(moved):
        inputs = [picked(x) if x is not None and x in varying else x for x in node.inputs]
        attributes = {**node.attributes, **({"axis": -1} if "axis" in node.attributes else {})}
        g.layer = node.layer
        twin = g.node(
            node.op_type, inputs, attributes, len(node.outputs), domain=node.domain, name=node.name, strict=False
        )
        for old, new in zip(node.outputs, twin.outputs, strict=True):
            new.dtype, new.shape = old.dtype, new.shape or (*picked(node.input(0)).shape[:1], *old.shape[2:])  # type: ignore[index]
            rows[old] = new
    return picked(logits)


def _uncast(value: Value) -> Value:
    while (cast := made_by(value, "Cast")) and cast.input(0).dtype == value.dtype:
        value = cast.input(0)
    return origin(value)


def token_losses(logits: Value, labels: Value) -> Value:
    """Of rows [tokens, vocabulary], and 0 for a negative label."""
    found, cap, scale, bias = _uncast(logits), 0.0, None, None
    if (capped := _CAPPED.find(found)) and capped["inner"] == capped["outer"] > 0:
        found, cap = _uncast(capped["x"]), capped["inner"]
    if scaled := _SCALED.find(found):
        found, scale = _uncast(scaled["x"]), scaled["factor"]
    elif shifted := next((each for each in _SHIFTED.match(found, {}) if each["bias"].rank == 1), None):
        found, bias = _uncast(shifted["product"]), shifted["bias"]
    product = made_by(found, "MatMul")
    if product is None or product.input(1).rank != 2 or (bias is not None and bias.shape != (found.shape or ())[1:]):
        return value_scores(idioms.widen(logits), labels)[0]
    x, weight, transposed = product.input(0), product.input(1), False
    while (turn := made_by(weight, "Transpose")) and turn.attribute("perm") in (None, [1, 0]):
        weight, transposed = turn.input(0), not transposed
    operands = x if scale is None else x * scale, weight, labels, bias
    return LINEAR_CROSS_ENTROPY(*operands, transposed=int(transposed), cap=cap, name=product.name)[0]


def recomputed(result: Value, swapped: Mapping[Value, Value]) -> Value:
    """The result again, with each key of `swapped` replaced by its earlier value."""
    g, twins = result.builder, dict[Any, Any]()
    for node in live_nodes(g.nodes, [result])[0]:
        if node.output in swapped:
            twins[node.output] = twins.get(swapped[node.output], swapped[node.output])
        elif not twins.keys().isdisjoint(node.reads):
            g.layer = node.layer
            twin = control.copied(g, node, [twins.get(x, x) for x in node.inputs], twins)
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                twins[old], new.shape = new, old.shape
    return twins.get(result, result)
