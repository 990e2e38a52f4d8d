"""AddUp: the sum of two or three tensors of one shape, rounded once."""

from typing import Any

from ort_ops.ir import idioms
from ort_ops.ir.operator import INTERNAL_DOMAIN, Operator, Port, check_same_shape
from ort_ops.ir.table import Gradients, register, rule
from ort_ops.ir.value import Node, Value


def _check(a: Any, b: Any, c: Any) -> None:
    check_same_shape("B", b, "A", a.shape)
    check_same_shape("C", c, "A", a.shape)


def _formula(a: Any, b: Any, c: Any) -> list[Any]:
    return [a + b if c is None else a + b + c]


ADD_UP = register(
    Operator(
        "AddUp",
        INTERNAL_DOMAIN,
        inputs=(Port("A"), Port("B"), Port("C", True)),
        outputs=(Port("Out"),),
        check=_check,
        shapes=lambda a, b, c: [a.shape],
        reference=_formula,
        decompose=lambda *terms: _formula(*map(idioms.widen, terms)),
    )
)


@rule("AddUp", INTERNAL_DOMAIN)
def _gradient(node: Node, d_out: Value) -> Gradients:
    return [d_out] * 3
