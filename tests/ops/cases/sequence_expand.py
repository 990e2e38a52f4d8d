import numpy as np

from tests.ops.cases import Case, floats, integers, normal

OP = "SequenceExpand"
HINT = "Are these lengths? Use ort_ops.offsets(lengths)."
ROWS = floats([10, 20, 30])
_BAD_OFFSETS = {
    "start": ([1, 1, 2, 3], f"Offsets[0] is 1, but offsets must start at 0. {HINT}"),
    "negative": ([0, -1, 1, 3], "Offsets[1] is -1, but offsets must never decrease, and the one before is 0."),
    "decrease": ([0, 2**40, 1, 3], f"Offsets[2] is 1, but offsets must never decrease, and the one before is {2**40}."),
    "too-far": ([0, 1, 1, 9], "Offsets[3] is 9, but the last offset must equal the number of rows, 3."),
    "too-short": ([0, 1, 1, 2], "Offsets[3] is 2, but the last offset must equal the number of rows, 3."),
}
CASES = [
    Case(OP, "by-hand", [ROWS, integers([0, 1, 1, 3])], expected=[[10, 30, 30]]),
    Case(OP, "rank3", [normal(4, 2, 3), integers([0, 0, 3, 4, 4])]),
    Case(OP, "with-y", [normal(3, 2), integers([0, 2, 2, 5]), normal(5, 4)]),
    Case(OP, "token-y", [normal(2, 2), integers([0, 1, 3]), np.array([7, 8, 9], np.int32)]),
    Case(OP, "all-empty", [normal(2, 3), integers([0, 0, 0])]),
    Case(OP, "no-sequences", [normal(0, 3), integers([0])]),
    Case(OP, "no-columns", [normal(2, 0), integers([0, 1, 3])]),
    Case(f"{OP}Grad", "by-hand", [floats([1, 1, 1]), integers([0, 1, 1, 3])], expected=[[1, 0, 2]]),
    Case(f"{OP}Grad", "rank3", [normal(5, 2, 2), integers([0, 0, 3, 5, 5])]),
    Case(f"{OP}Grad", "all-empty", [normal(0, 2), integers([0, 0, 0])], expected=[[[0, 0], [0, 0]]]),
    Case(
        f"{OP}Grad",
        "nan-stays-in-its-sequence",
        [floats([np.nan, 1, 2, np.inf]), integers([0, 1, 3, 4])],
        expected=[[np.nan, 3, np.inf]],
        smooth=False,
    ),
    Case(
        OP, "lengths", [ROWS, integers([1, 0, 2])], error=f"X has 3 rows, so Offsets needs 4 entries, but has 3. {HINT}"
    ),
    Case(OP, "scalar", [floats(1), integers([0, 1])], error="X has shape [], but needs rank 1 or more."),
    Case(OP, "matrix", [ROWS, integers([[0, 1], [2, 3]])], error="Offsets has shape [2, 2], but needs rank 1."),
    *(
        Case(op, label, [ROWS, integers(bounds), *y], error=message, bad_values=True)
        for label, (bounds, message) in _BAD_OFFSETS.items()
        for op, y in ((OP, [ROWS]), (f"{OP}Grad", []))
    ),
]
