from tests.ops.cases import Case, floats, normal

OP = "ElementwiseMul"
_SHAPES = {  # X, Y, axis, Out
    "same": ((2, 3), (2, 3), -1, (2, 3)),
    "scalar": ((2, 3), (), -1, (2, 3)),
    "scalars": ((), (), -1, ()),
    "ends": ((2, 3, 2), (3, 2), -1, (2, 3, 2)),
    "middle": ((2, 3, 2, 2), (3, 2), 1, (2, 3, 2, 2)),
    "first": ((2, 3, 2), (2,), 0, (2, 3, 2)),
    "x-is-smaller": ((3,), (2, 3, 2), 1, (2, 3, 2)),
    "ones-stick-out": ((2, 3), (3, 1), 1, (2, 3)),
    "both-broadcast": ((2, 1, 3, 1), (2, 1, 2), 1, (2, 2, 3, 2)),
    "empty": ((0, 3), (3,), -1, (0, 3)),
    "empty-against-one": ((2, 1), (0,), -1, (2, 0)),
}
MISMATCH = "{} has shape {}, which does not line up with {}'s shape, {}, at axis {}. Dimensions must be equal or 1."
CASES = [
    *(Case(OP, label, [normal(*x), normal(*y)], {"axis": axis}) for label, (x, y, axis, _) in _SHAPES.items()),
    *(
        Case(f"{OP}Grad", label, [normal(*out), normal(*x), normal(*y)], {"axis": axis})
        for label, (x, y, axis, out) in _SHAPES.items()
    ),
    Case(OP, "by-hand", [floats([[1, 2], [3, 4]]), floats([10, 20])], {"axis": 0}, expected=[[[10, 20], [60, 80]]]),
    Case(OP, "mismatch", [normal(2, 4), normal(3)], error=MISMATCH.format("Y", [3], "X", [2, 4], -1)),
    Case(OP, "x-mismatch", [normal(3), normal(2, 3)], {"axis": 0}, error=MISMATCH.format("X", [3], "Y", [2, 3], 0)),
    Case(
        OP, "sticks-out", [normal(2, 3), normal(3, 2)], {"axis": 1}, error=MISMATCH.format("Y", [3, 2], "X", [2, 3], 1)
    ),
    Case(OP, "axis", [normal(2, 3), normal(3)], {"axis": -2}, error=MISMATCH.format("Y", [3], "X", [2, 3], -2)),
]
