import numpy as np

from tests.ops.cases import Case, floats, integers, normal

OP = "SequencePool"
ROWS, BOUNDS = floats([[1, 8], [3, 8], [2, -1], [2, 1], [5, 6]]), integers([0, 4, 4, 5])
DECREASE = "Offsets[2] is 1, but offsets must never decrease, and the one before is 9."
TOO_FAR = "Offsets[1] is 9, but the last offset must equal the number of rows, 5."
SPECIAL = [floats([1, np.nan, np.nan, -np.inf, -np.inf]), integers([0, 3, 5])]
CASES = [
    Case(OP, "sum", [normal(3, 1, 2), integers([0, 0, 2, 3, 3])]),
    Case(OP, "mean", [ROWS, BOUNDS], {"mode": "mean", "pad_value": 7.0}, [[[2, 4], [7, 7], [5, 6]]]),
    Case(OP, "max", [normal(5, 2), BOUNDS], {"mode": "max", "pad_value": -1.0}),
    Case(OP, "max-nan", SPECIAL, {"mode": "max"}, [[np.nan, -np.inf]], smooth=False),
    Case(f"{OP}Grad", "mean", [floats([8, 1, 3]), BOUNDS, integers(5)], {"mode": "mean"}, [[2, 2, 2, 2, 3]]),
    Case("SequenceMaxGrad", "plain", [normal(3, 2), normal(5, 2), BOUNDS]),
    Case("SequenceMaxGrad", "first-wins", [floats([4, 5]), *SPECIAL], expected=[[0, 4, 0, 5, 0]], smooth=False),
    Case(
        OP,
        "mode",
        [ROWS, BOUNDS],
        {"mode": "average"},
        error="mode is 'average', but must be one of sum, mean, sqrt, first, last, max.",
    ),
    Case(OP, "no-offsets", [ROWS, integers([])], error="Offsets is empty, but needs at least the entry 0."),
    Case(
        "SequenceMaxGrad",
        "width",
        [normal(3, 1), ROWS, BOUNDS],
        error="dOut has shape [3, 1], but needs Out's shape, [3, 2].",
    ),
    Case(OP, "decrease", [ROWS, integers([0, 9, 1, 5])], {"mode": "last"}, error=DECREASE, bad_values=True),
    Case(OP, "too-far", [ROWS, integers([0, 9])], {"mode": "max"}, error=TOO_FAR, bad_values=True),
    Case(f"{OP}Grad", "too-far", [normal(1), integers([0, 9]), integers(5)], error=TOO_FAR, bad_values=True),
]
