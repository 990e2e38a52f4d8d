from numpy import inf, nan

from tests.ops.cases import Case, floats, normal

OP = "RowSoftmax"
MASKED = [floats([[0, 0], [4, 0]]), floats([[nan, nan], [0.5, 0.5]])]
CASES = [
    Case(OP, "by-hand", [floats([900, -inf, 900])], expected=[[0.5, 0, 0.5]], smooth=False),
    Case(OP, "log", [normal(2, 1, 3)], {"log": 1}),
    Case(f"{OP}Grad", "masked", MASKED, expected=[[[0, 0], [1, -1]]], smooth=False),
    Case(f"{OP}Grad", "log", [normal(2, 3), -abs(normal(2, 3))], {"log": 1}),
    Case(f"{OP}Grad", "shape", [normal(2), normal(3)], error="dY has shape [2], but needs Y's shape, [3]."),
]
