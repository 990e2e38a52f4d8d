"""AddUp: the sum of two or three tensors of one shape, rounded once."""

from typing import Any

from ort_ops.ir import Gradients, Node, Value, define, idioms, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_same_shape


def _check(a: Any, b: Any, c: Any) -> None:
    check_same_shape("B", b, "A", a.shape)
    check_same_shape("C", c, "A", a.shape)


def _formula(a: Any, b: Any, c: Any) -> list[Any]:
    return [a + b if c is None else a + b + c]


ADD_UP = define(
    "AddUp",
    INTERNAL_DOMAIN,
    inputs=(Port("A"), Port("B"), Port("C", True)),
    outputs=(Port("Out"),),
    check=_check,
    reference=_formula,
    decompose=lambda *terms: _formula(*map(idioms.widen, terms)),
)


@rule("AddUp", INTERNAL_DOMAIN)
def _gradient(node: Node, d_out: Value) -> Gradients:
    return [d_out] * 3
