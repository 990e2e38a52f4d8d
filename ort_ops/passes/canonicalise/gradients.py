"""Removes passes over memory that differentiation leaves around matrix products."""

from functools import reduce

from ort_ops.ir import (
    INTERNAL_DOMAIN,
    Graph,
    Node,
    Results,
    Value,
    dtypes,
    made_by,
    only_reader,
    origin,
    pattern,
    rewriting,
)
from ort_ops.ir.formulas import op, ours
from ort_ops.ops.add_up import ADD_UP
from ort_ops.ops.linear import LINEAR_GRAD, made_by_linear, rebuilt


def canonicalise_gradients(g: Graph) -> None:
    """Values change only by being rounded less."""
    rewriting.eliminate_dead_code(g)
    for each in (_without_rounding, _sum_in_product):
        rewriting.rewrite(g, rewriting.first_of(each))


def _terms(node: Node | None) -> list[Value]:
    """What the node adds up, if it is a sum without broadcasting."""
    if node is None or node.key not in (("", "Add"), (INTERNAL_DOMAIN, "AddUp")):
        return []
    terms = [value for value in node.inputs if value is not None]
    return terms if node.domain or (terms[0].shape is not None and terms[0].shape == terms[1].shape) else []


def _unrounded(value: Value) -> list[Value]:
    """The float32 weight gradients whose sum this half value is; none if it is anything else."""
    if cast := made_by(value, "Cast"):
        source = origin(cast.input(0)).producer
        is_gradient = source is not None and source.is_a("LinearGrad", domain=INTERNAL_DOMAIN)
        return [cast.input(0)] if is_gradient and cast.input(0).dtype == dtypes.FLOAT else []
    node = origin(value).producer
    # A sum of anything else may have a long history, which is not worth searching.
    terms = _terms(node)
    found = [_unrounded(term) for term in terms] if all(made_by(term, "Cast") for term in terms) else [[]]
    return [each for term in found for each in term] if all(found) else []


@pattern("a weight's gradient", op.Cast(to=dtypes.FLOAT))
def _without_rounding(node: Node) -> Results:
    """A weight's gradient is computed in float32, so it need not pass through the weight's half type."""
    terms = _unrounded(node.input(0)) if node.input(0).dtype in dtypes.HALVES else []
    return [reduce(Value.__add__, terms)] if terms else None


@pattern("an addend", op.Add() | ours.AddUp())
def _sum_in_product(node: Node) -> Results:
    """Products take the other terms of a sum as their addend."""
    terms = _terms(node)
    products = [term for term in terms if only_reader(term) is node and _takes_addend(term)]
    if not products:
        return None
    others = [term for term in terms if term not in products] or [products.pop(0)]
    total = others[0] if len(others) == 1 else ADD_UP(*others)[0]
    for term in products:
        total = rebuilt(found, addend=total) if (found := made_by_linear(term)) else _add_to_gradient(term, total)
    return [total]


def _takes_addend(value: Value) -> bool:
    if node := made_by_linear(value):
        return node.optional(3) is None and not node.attribute("padding")
    node = made_by(value, "LinearGrad", domain=INTERNAL_DOMAIN)
    return node is not None and node.optional(2) is None


def _add_to_gradient(d_weight: Value, addend: Value) -> Value:
    node = origin(d_weight).producer
    assert node is not None
    (dy, x, *_), attributes = LINEAR_GRAD.arguments(node)
    scatter = made_by(addend, "IndexAdd", domain=INTERNAL_DOMAIN)
    # A tied table: its embedding's gradient goes straight to the rows that were looked up.
    more = scatter.inputs[:2] if scatter and only_reader(addend) else [addend]
    return LINEAR_GRAD(dy, x, *more, **attributes)[0]
