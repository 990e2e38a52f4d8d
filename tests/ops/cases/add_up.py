from tests.ops.cases import Case, floats, normal

CASES = [
    Case("AddUp", "by-hand", [floats([1, 2]), floats([10, 20]), floats([4, 8])], expected=[[15, 30]]),
    Case("AddUp", "shape", [normal(2), normal(3)], error="B has shape [3], but needs A's shape, [2]."),
]
