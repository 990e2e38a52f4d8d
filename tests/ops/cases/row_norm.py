from tests.ops.cases import Case, floats, normal

OP = "RowNorm"
BY_HAND = [floats([[1, 2]]), floats([2, 3]), floats([10, 20]), floats([[0, 3]])]
CASES = [
    Case(OP, "by-hand", BY_HAND, {"epsilon": 0.0}, expected=[[[8, 23]], [[1, 5]]], smooth=False),
    Case(OP, "rms", [normal(2, 1, 4), normal(4)], {"centred": 0, "epsilon": 0.5}),
    Case(f"{OP}Grad", "plain", [normal(2, 1, 4), normal(2, 1, 4), normal(4), normal(2, 1, 4)], costly=True),
    Case(OP, "scale", [normal(2, 3), normal(2)], error="Scale has shape [2], but needs a row's shape, [3]."),
]
