from tests.ops.cases import Case, floats, integers, normal

OP = "IndexAdd"
CASES = [
    Case(OP, "by-hand", [floats([1, 2, 4]), integers([2, 0, -1]), integers(3)], expected=[[2, 0, 5]]),
    Case(OP, "rank3", [normal(5, 2, 2), integers([3, 3, 0, 1, 3]), integers(5)]),
    Case(OP, "empty", [normal(0, 2), integers([]), integers(1)], expected=[[[0, 0]]]),
    Case(
        OP,
        "range",
        [normal(3), integers([0, 1, 7]), integers(4)],
        error="Indices[2] is 7, but there are only 4 rows.",
        bad_values=True,
    ),
]
