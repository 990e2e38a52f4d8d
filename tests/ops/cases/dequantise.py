import numpy as np

from tests.ops.cases import Case, floats, normal

OP, LIKE = "Dequantise", floats(0)
LEVELS = np.uint8([[[0x21, 0xF0], [0x98, 0x07]]])
CASES = [
    Case(OP, "by-hand", [LIKE, LEVELS, floats([[1, 0.5]])], {"width": 7}, expected=[[[-7, -6, -8, 7, 0, 0.5, -0.5]]]),
    Case(
        OP,
        "packed-zeros",
        [LIKE, LEVELS, floats([[1, 2]]), None, np.uint8([[0x0D]])],
        {"bits": 2, "width": 10},
        expected=[[[0, -1, 1, -1, -1, -1, 2, 2, -6, -2]]],
    ),
    Case(OP, "zeros", [LIKE, LEVELS, normal(1, 2) / 64, normal(1, 2)], {"bits": 8, "width": 4}),
    Case(
        OP,
        "width",
        [LIKE, LEVELS, normal(1, 2)],
        {"width": 9},
        error="width is 9, but a row of Levels holds 8 numbers.",
    ),
    Case(
        OP, "scales", [LIKE, LEVELS, normal(2)], error="Scales has shape [2], but needs a block table's shape, [1, 2]."
    ),
]
