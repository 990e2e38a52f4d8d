from tests.ops.cases import Case, floats, normal

CASES = [
    Case(
        "BatchProduct",
        "by-hand",
        [floats([[[1, 2]], [[3, 4]]]), floats([[[1], [10]], [[1], [-1]]])],
        expected=[[[[21]], [[-1]]]],
    ),
    Case("BatchProduct", "left-turned", [normal(2, 1, 3, 2), normal(2, 1, 3, 4)], {"transposed_a": 1}),
    Case("BatchProduct", "right-turned", [normal(9, 1, 2), normal(9, 3, 2)], {"transposed_b": 1}),
    Case("BatchProduct", "both-turned", [normal(3, 2), normal(4, 3)], {"transposed_a": 1, "transposed_b": 1}),
    Case(
        "BatchProduct",
        "depth",
        [normal(2, 1, 3), normal(2, 4, 5)],
        error="B has shape [2, 4, 5], but needs a factor's shape, [2, 3, 5].",
    ),
]
