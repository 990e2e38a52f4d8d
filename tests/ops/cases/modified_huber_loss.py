from numpy import inf, nan

from tests.ops.cases import Case, floats, integers, normal

OP = "ModifiedHuberLoss"
SCORES, LABELS = floats([[-2], [-0.5], [0.5], [2]] * 2), [[1]] * 4 + [[0]] * 4
SPECIAL = [floats([nan, inf, -inf, -1, 1]), integers([1] * 5)]
BAD = "but labels must be 0 or 1."
CASES = [
    Case(OP, "by-hand", [SCORES, integers(LABELS)], expected=[[[8], [2.25], [0.25], [0], [0], [0.25], [2.25], [8]]]),
    Case(OP, "float-labels", [normal(8, 1) * 2, floats(LABELS)], smooth=False),
    Case(OP, "scalar", [floats(0.25), integers(1)], expected=[0.5625]),
    Case(OP, "empty", [normal(0, 1), integers([]).reshape(0, 1)]),
    Case(OP, "special", SPECIAL, expected=[[nan, 0, inf, 4, 0]], smooth=False),
    Case(f"{OP}Grad", "plain", [normal(8, 1), SCORES, integers(LABELS)]),
    Case(f"{OP}Grad", "float-labels", [normal(8, 1), SCORES, floats(LABELS)], smooth=False),
    Case(f"{OP}Grad", "special", [floats([1] * 5), *SPECIAL], expected=[[nan, 0, -4, -4, 0]], smooth=False),
    Case(OP, "shape", [normal(3, 1), floats([0, 1, 1])], error="Y has shape [3], but needs X's shape, [3, 1]."),
    Case(OP, "label", [normal(4), integers([0, 1, 2, 3])], error=f"Y[2] is 2, {BAD}", bad_values=True),
    Case(OP, "soft-label", [normal(2), floats([1, 0.5])], error=f"Y[1] is 0.5, {BAD}", bad_values=True),
    Case(OP, "nan-label", [normal(2), floats([nan, 0])], error=f"Y[0] is nan, {BAD}", bad_values=True),
    Case(
        OP,
        "signed-label",
        [normal(2), floats([1, -1])],
        error=f"Y[1] is -1, {BAD} Convert labels of -1 and 1 with (Y + 1) / 2.",
        bad_values=True,
    ),
    Case(f"{OP}Grad", "label", [normal(2), normal(2), integers([0, 7])], error=f"Y[1] is 7, {BAD}", bad_values=True),
]
