"""Reads arithmetic as a polynomial, for functions that exporters spell in too many orders to list."""

import math
from collections import defaultdict
from collections.abc import Callable

from ort_ops.ir import Value
from ort_ops.ir.queries import made_by, number

# The coefficient of each a^i b^j, by (i, j).
Polynomial = dict[tuple[int, int], float]
A: Polynomial = {(1, 0): 1}
B: Polynomial = {(0, 1): 1}


def _times(left: Polynomial, right: Polynomial) -> Polynomial:
    product: Polynomial = defaultdict(float)
    for (i, j), a in left.items():
        for (k, m), b in right.items():
            product[i + k, j + m] += a * b
    return dict(product)


def read(value: Value, unknown: Callable[[Value], Polynomial | None], depth: int) -> Polynomial | None:
    """The value in terms of those for which `unknown` gives A or B, if constants and arithmetic lead there."""
    if (found := unknown(value)) is not None:
        return found
    if (constant := number(value)) is not None:
        return {(0, 0): constant}
    node = made_by(value, "Add", "Sub", "Mul", "Div", "Pow", "Neg")
    if depth == 0 or node is None or (left := read(node.input(0), unknown, depth - 1)) is None:
        return None
    if node.op_type == "Neg":
        return _times(left, {(0, 0): -1})
    if (right := read(node.input(1), unknown, depth - 1)) is None:
        return None
    constant = right[0, 0] if right.keys() == {(0, 0)} else None
    if node.op_type == "Div":
        return {powers: c / constant for powers, c in left.items()} if constant else None
    if node.op_type == "Pow":
        return {2.0: (square := _times(left, left)), 3.0: _times(square, left)}.get(constant or 0)
    if node.op_type == "Mul":
        return _times(left, right)
    sign = 1 if node.op_type == "Add" else -1
    return {powers: left.get(powers, 0) + sign * right.get(powers, 0) for powers in {**left, **right}}


def is_close(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    """Whether they differ only by the rounding of a few constants."""
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], c, rel_tol=tolerance) for powers, c in wanted.items())
