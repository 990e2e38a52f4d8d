import numpy as np

from tests.ops.cases import Case, integers, normal

LABELS = integers([[1, 1, 3], [2, -100, 1], [-1, -1, -1]])
SAVED = [normal(3), np.concatenate([normal(3, 5, 1) + 3, abs(normal(3, 5, 1))], 2), abs(normal(3, 5, 4))]
CASES = [
    Case("Ctc", "repeats-and-padding", [normal(3, 5, 4), LABELS], costly=True),
    Case("Ctc", "lengths", [normal(3, 4, 5), LABELS, integers([9, 2, 0])], {"blank": 4}, costly=True),
    Case("Ctc", "no-path", [normal(3, 3, 4), LABELS, integers([3, 0, 1])], smooth=False, costly=True),
    Case("Ctc", "no-labels", [normal(2, 2, 3), np.zeros((2, 0), np.int64)], smooth=False, costly=True),
    Case("Ctc", "one-class", [np.zeros((1, 2, 1)), integers([[-1]])], expected=[[0]], smooth=False, costly=True),
    Case("CtcGrad", "repeats-and-padding", [normal(3, 5, 4), LABELS, *SAVED], costly=True),
]
