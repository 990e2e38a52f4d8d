from tests.ops.cases import Case, floats, integers, normal

LIKE, RANGE = floats(0), "Indices[1] is 7, but there are only 4 rows."
CASES = [
    Case("SortIndices", "by-hand", [LIKE, integers([2, 0, -1, 0]), integers(3)], expected=[[1, 3, 0, 2], [0, 2, 2, 4]]),
    Case("SortIndices", "empty", [LIKE, integers([]), integers(1)], expected=[[], [0, 0]]),
    Case("GatherSum", "by-hand", [floats([1, 2]), integers([1, 0, -1]), integers([0, 1, 1, 3])], expected=[[2, 0, 3]]),
    Case("GatherSum", "rank3", [normal(3, 2, 4), integers([0, 2, 2, 1, 0]), integers([0, 3, 5])]),
    Case("GatherSum", "empty", [normal(3, 2), integers([]), integers([0, 0])], expected=[[[0, 0]]]),
    Case("GatherSum", "range", [normal(4), integers([0, 7]), integers([0, 2])], error=RANGE, bad_values=True),
    Case(
        "GatherSum",
        "short",
        [normal(4), integers([0, 1]), integers([0, 1])],
        error="Offsets[1] is 1, but the last offset must equal the number of rows, 2.",
        bad_values=True,
    ),
]
