import numpy as np

from tests.ops.cases import Case, floats, integers, normal

OP, GRAD, LABELS = "LinearCrossEntropy", "LinearCrossEntropyGrad", integers([2, -100, 0])
CASES = [
    Case(
        OP,
        "by-hand",
        [floats([[0], [5]]), floats([[1, 3]]), integers([1, -1])],
        expected=[[np.log(2), 0], [[-1], [0]]],
    ),
    Case(OP, "capped", [normal(3, 2), normal(4, 2), LABELS, normal(4)], {"transposed": 1, "cap": 2.0}),
    Case(
        OP,
        "labels",
        [normal(2, 2), normal(2, 4), LABELS],
        error="Labels has shape [3], but needs a column's shape, [2].",
    ),
    Case(GRAD, "plain", [normal(3, 2), normal(2, 4), LABELS, normal(4), normal(3)], costly=True),
]
