"""BatchProduct: the products of two stacks of matrices, either of which may be stored transposed."""

from typing import Any

import numpy as np

from ort_ops.ir import Gradients, Node, Shape, Value, define, idioms, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape


def _as_factor(shape: Shape, is_transposed: int) -> Shape:
    return (*shape[:-2], shape[-1], shape[-2]) if is_transposed else tuple(shape)


def _shapes(a: Any, b: Any, transposed_a: int, transposed_b: int, tf32: int) -> list[Shape | None]:
    check_rank("A", a, 2, or_more=True)
    if a.shape is None or b.shape is None:
        return [None]
    check_rank("B", b, len(a.shape))
    left, right = _as_factor(a.shape, transposed_a), _as_factor(b.shape, transposed_b)
    check_same_shape("B", b, "a factor", _as_factor((*left[:-2], left[-1], right[-1]), transposed_b))
    stack = (
        m if isinstance(m, int) or not isinstance(n, int) else n for m, n in zip(left[:-2], right[:-2], strict=True)
    )
    return [(*stack, left[-2], right[-1])]


def _reference(a: np.ndarray, b: np.ndarray, transposed_a: int, transposed_b: int, tf32: int) -> list[np.ndarray]:
    return [(a.mT if transposed_a else a) @ (b.mT if transposed_b else b)]


def _decompose(a: Value, b: Value, transposed_a: int, transposed_b: int, tf32: int) -> list[Value]:
    a, b = (
        idioms.swap_last_axes(x) if turns else x
        for x, turns in zip(map(idioms.widen, (a, b)), (transposed_a, transposed_b), strict=True)
    )
    return [a @ b]


BATCH_PRODUCT = define(
    "BatchProduct",
    INTERNAL_DOMAIN,
    inputs=(Port("A"), Port("B")),
    outputs=(Port("Y"),),
    attributes={"transposed_a": 0, "transposed_b": 0, "tf32": 0},
    check=_shapes,
    shapes=_shapes,
    reference=_reference,
    decompose=_decompose,
    autocast="always",
)


@rule("BatchProduct", INTERNAL_DOMAIN)
def _gradient(node: Node, d_y: Value) -> Gradients:
    a, b, turns_a, turns_b = (
        node.input(0),
        node.input(1),
        node.attribute("transposed_a"),
        node.attribute("transposed_b"),
    )

    def product(left: Value, right: Value, turns_left: int, turns_right: int) -> Value:
        turns = {"transposed_a": int(turns_left), "transposed_b": int(turns_right), "tf32": node.attribute("tf32")}
        return BATCH_PRODUCT(left, right, name=f"{node.name}_grad", **turns)[0]

    return [
        lambda: product(b, d_y, turns_b, True) if turns_a else product(d_y, b, False, not turns_b),
        lambda: product(d_y, a, True, turns_a) if turns_b else product(a, d_y, not turns_a, False),
    ]
