from tests.ops.cases import Case, floats, normal


def vectors(channels):
    return [normal(channels), normal(channels), normal(channels), normal(channels) ** 2 + 0.5]


CASES = [
    Case(
        "BatchStatistics",
        "by-hand",
        [floats([[8], [12]]), floats([2]), floats([4])],
        {"momentum": 0.75},
        expected=[[10], [4], [4], [5]],
        costly=True,
    ),
    Case("BatchNorm", "all", [normal(2, 2, 3), *vectors(3), normal(2, 2, 3)], {"relu": 1}, costly=True),
    Case(
        "BatchNormGrad",
        "training",
        [normal(4, 2), None, normal(4, 2), None, *vectors(2)],
        {"relu": 1, "training": 1},
        costly=True,
    ),
    Case("BatchNorm", "scale", [normal(2, 3), normal(2)], error="Scale has shape [2], but needs a pixel's shape, [3]."),
]
