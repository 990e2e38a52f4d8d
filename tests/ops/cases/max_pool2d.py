import numpy as np

from tests.ops.cases import Case, floats, integers, normal

CASES = [
    Case(
        "MaxPool2d",
        "by-hand",
        [floats([[[[1], [-4], [-3], [2]]]]), floats([-2]), floats([1])],
        {"kernel_shape": [1, 2], "strides": [1, 2], "pads": [0, 1, 0, 1]},
        expected=[[[[[-1], [9], [-3]]]], [[[[1], [0], [0]]]], [[[[1], [-4], [2]]]]],
        costly=True,
    ),
    Case(
        "MaxPool2dGrad",
        "overlapping",
        [normal(1, 2, 2, 1), np.array([3, 255, 1, 0], np.uint8).reshape(1, 2, 2, 1), integers([1, 3, 3, 1])],
        {"kernel_shape": [2, 2]},
    ),
]
