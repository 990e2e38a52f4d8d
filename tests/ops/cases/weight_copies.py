from tests.ops.cases import Case, floats, normal

LIKE, PARTS = floats(0), [floats([[1], [2]]), floats([[3], [4]]), floats([[5], [6]])]
CASES = [
    Case("Narrow", "by-hand", [LIKE, floats([1, -2])], expected=[[1, -2]]),
    Case("JoinThree", "by-hand", [LIKE, *PARTS], expected=[[[1, 3, 5], [2, 4, 6]]]),
    Case(
        "JoinThree", "shape", [LIKE, *PARTS[:2], normal(1, 1)], error="C has shape [1, 1], but needs A's shape, [2, 1]."
    ),
    Case("SplitThree", "by-hand", [floats([[1, 3, 5], [2, 4, 6]])], expected=PARTS),
    Case("SplitThree", "size", [normal(4)], error="X has shape [4], which cannot be cut in three along axis -1."),
]
