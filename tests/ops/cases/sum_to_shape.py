from tests.ops.cases import Case, floats, integers, normal

OP = "SumToShape"
CASES = [
    Case(OP, "by-hand", [floats([[1, 2], [3, 4]]), integers([2, 1])], expected=[[[3], [7]]]),
    Case(OP, "scattered", [normal(2, 3, 2, 2), integers([3, 1, 2])]),
    Case(OP, "nothing", [normal(2, 3), integers([2, 3])]),
    Case(OP, "everything", [normal(2, 3), integers([])]),
    Case(OP, "scalar", [normal(), integers([])]),
    Case(OP, "empty", [normal(0, 2), integers([2])], expected=[[0, 0]]),
    Case(
        OP,
        "mismatch",
        [normal(2, 3), integers([4])],
        error="X has shape [2, 3], which Shape, [4], does not broadcast to.",
    ),
]
