import numpy as np

from tests.ops.cases import Case, floats, integers

OP, LATER = "FirstFault", floats([5, 6, 7, 8])
CASES = [
    Case(
        OP, "second", [LATER, np.array([0, 1, 1], bool), floats([1, 2, 3]), integers([4])], {"code": 3}, [[3, 1, 2, 0]]
    ),
    Case(OP, "none", [LATER, np.zeros(0, bool), integers([])], expected=[LATER], smooth=False),
]
