import numpy as np

from tests.ops.cases import Case, floats, integers, normal
from tests.ops.cases.sequence_pool import DECREASE

OP = "SequenceSoftmax"
CASES = [
    Case(OP, "rank3", [normal(4, 1, 2), integers([0, 0, 3, 4, 4])]),
    Case(
        OP,
        "extreme",
        [floats([4096, 4096, -np.inf, -4096, np.nan, 1, -np.inf]), integers([0, 2, 4, 6, 7])],
        expected=[[0.5, 0.5, 0, 1, np.nan, np.nan, np.nan]],
        smooth=False,
    ),
    Case(f"{OP}Grad", "matrix", [normal(4, 2), normal(4, 2), integers([0, 3, 3, 4])]),
    Case(OP, "decrease", [normal(5), integers([0, 9, 1, 5])], error=DECREASE, bad_values=True),
]
