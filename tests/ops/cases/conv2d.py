from tests.ops.cases import Case, floats, integers, normal

UNEVEN = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 0, 1], "group": 2}
CASES = [
    Case(
        "Conv2d",
        "by-hand",
        [floats([[[[1], [2], [3]]]]), floats([[[[1, 10]]], [[[0, -1]]]])],
        {"pads": [0, 1, 0, 0], "strides": [1, 2]},
        expected=[[[[[10, -1], [32, -3]]]]],
        smooth=False,
    ),
    Case("Conv2d", "uneven", [normal(2, 3, 3, 4), normal(2, 2, 2, 2)], UNEVEN, costly=True),
    Case(
        "Conv2dGrad",
        "uneven",
        [normal(2, 2, 2, 2), normal(2, 4, 3, 3), normal(2, 2, 2, 2)],
        {**UNEVEN, "channels_first": 1},
        costly=True,
    ),
    Case("Conv2dTransposed", "uneven", [normal(2, 2, 2, 2), normal(2, 2, 2, 2), integers([2, 3, 3, 4])], UNEVEN),
    Case(
        "Conv2d",
        "channels",
        [normal(1, 2, 2, 3), normal(2, 2, 1, 1)],
        error="W has shape [2, 2, 1, 1], which does not fit 3 channels with group 1.",
    ),
]
