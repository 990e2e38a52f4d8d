from tests.ops.cases import Case, floats, integers, normal
from tests.ops.cases.sequence_pool import DECREASE

OP = "SequenceRepeat"
ROWS, BOUNDS = floats([1, 2, 3]), integers([0, 2, 3])
_BAD_VALUES = {
    "decrease": ([0, 9, 1, 3], 2, DECREASE),
    "negative": (BOUNDS, [2, -1], "Repeats[1] is -1, but must be 0 or more."),
    "overflow": (BOUNDS, 2**62, f"Repeats[0] is {2**62}, which makes the output too large to count."),
}
CASES = [
    Case(OP, "by-hand", [ROWS, BOUNDS, integers([2, 1])], expected=[[1, 2, 1, 2, 3], [0, 2, 4, 5]]),
    Case(OP, "scalar", [normal(3, 1, 2), integers([0, 0, 2, 3]), integers(2)]),
    Case(f"{OP}Grad", "by-hand", [floats([1, 2, 4]), BOUNDS, integers([0, 3]), integers(3)], expected=[[0, 0, 7]]),
    Case(
        OP,
        "count",
        [ROWS, BOUNDS, integers([2])],
        error="Offsets describes 2 sequences, so Repeats needs as many entries, but has 1.",
    ),
    Case(
        f"{OP}Grad",
        "rows",
        [ROWS, BOUNDS, integers(2), integers(3)],
        error="dOut has 3 rows, but Out has 6.",
        bad_values=True,
    ),
    *(
        Case(OP, label, [ROWS, integers(bounds), integers(repeats)], error=message, bad_values=True)
        for label, (bounds, repeats, message) in _BAD_VALUES.items()
    ),
]
