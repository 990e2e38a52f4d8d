from tests.ops.cases import Case, floats, normal

ONE = floats([1])
CASES = [
    Case("SgdUpdate", "by-hand", [floats([4]), floats([2]), floats([1, 0.5, 0.25, 0.5])], expected=[[3.25]]),
    Case(
        "MomentumUpdate", "nesterov", [normal(2, 3), normal(2, 3), normal(2, 3), floats([1, 2, 0.1, 0.2, 0.9, 1, 0.9])]
    ),
    Case(
        "AdamUpdate",
        "plain",
        [normal(5), normal(5), normal(5) ** 2 + 0.1, normal(5), floats([1, 2, 0.1, 0.2, 0.9, 0.01, 0.9, 0.999])],
    ),
    Case("SgdUpdate", "closed", [ONE, ONE * float("nan"), floats([0, 1, 1, 1])], expected=[[1]], smooth=False),
    Case("SgdUpdate", "scalars", [ONE, ONE, ONE], error="Scalars has 1 entries, but needs 4."),
    Case(
        "SgdUpdate",
        "shape",
        [normal(2), ONE, floats([1, 1, 1, 1])],
        error="Gradient has shape [1], but needs Weight's shape, [2].",
    ),
]
