from tests.ops.cases import Case, floats, integers, normal

X, MARGINS = floats([[1, 2], [3, 4]]), {"transposed": 1, "skipped": 1, "padding": 2}
CASES = [
    Case("Linear", "by-hand", [X, floats([[1], [10]]), floats([5]), floats([[1], [2]])], expected=[[[27], [50]]]),
    Case("Linear", "margins", [normal(2, 1, 4), normal(2, 3)], MARGINS),
    Case("Linear", "depth", [X, normal(3, 2)], error="X has 2 columns, but Weight, [3, 2], needs 3."),
    Case("Linear", "bias", [X, normal(2, 3), normal(2)], error="Bias has shape [2], but needs a row's shape, [3]."),
    Case("LinearGrad", "by-hand", [floats([[1], [10]]), X], expected=[[[31], [42]], [11]]),
    Case("LinearGrad", "indexed", [normal(2, 1, 4), normal(2, 1, 3), normal(3, 2), integers([1, 0, -1])], MARGINS),
    Case("LinearGrad", "rows", [X, normal(3, 2)], error="X has shape [3, 2], but needs the rows of dY, [2, 2]."),
]
