from tests.ops.cases import Case, floats, normal

CASES = [
    Case("SumOfSquares", "by-hand", [floats([[3, -4], [0, 12]])], expected=[[169]]),
    Case("SumOfSquares", "empty", [normal(0, 2)], expected=[[0]], smooth=False),
]
