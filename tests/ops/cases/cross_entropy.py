from numpy import inf, nan

from tests.ops.cases import Case, floats, integers, normal

OP = "CrossEntropy"
LOGITS, LABELS = floats([[3, -inf, nan], [nan, 1, 2], [-800, 0, inf]]), integers([0, -100, 0])
OPTIONS = [floats([0.5, 2, 1]), floats([[1, 3]]), floats(0.25)]
SAVED = [floats(0.5), floats(3), floats([[[3, 1], [2, 0.5]]])]
CASES = [
    Case(OP, "by-hand", [LOGITS, LABELS], {"classes": 2}, [400, 2, [[3, 0], [0, 0], [0, 0]]], smooth=False),
    Case(OP, "plain", [normal(3, 3), integers([2, 1, 0])], {"ignore_index": 1}),
    Case(OP, "options", [normal(1, 2, 4), integers([[2, 1]]), *OPTIONS], {"classes": 3}, smooth=False),
    Case(
        f"{OP}Grad", "options", [normal(1, 2, 4), integers([[2, -100]]), *SAVED, *OPTIONS], {"classes": 3}, costly=True
    ),
    Case(
        OP, "labels", [normal(3, 2), integers([0, 1])], error="Labels has shape [2], but needs a column's shape, [3]."
    ),
]
