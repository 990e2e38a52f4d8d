from numpy import inf, nan

from tests.ops.cases import Case, floats, normal

OP = "SmoothL1Loss"
SPECIAL = [floats([[nan], [inf], [-inf], [0]]), floats([[0]] * 4)]
_VARIANTS = {
    "plain": ([normal(5, 3), normal(5, 3)], {}),
    "inside": ([normal(3, 4), normal(3, 4), normal(3, 4)], {"sigma": 0.7}),
    "outside": ([normal(3, 4), normal(3, 4), None, normal(3, 4)], {"sigma": 2.0}),
    "both-rank3": ([normal(2, 3, 2) for _ in range(4)], {"sigma": 1.2345678}),
    "l1": ([normal(4, 2), normal(4, 2), normal(4, 2)], {"sigma": inf}),
    "no-rows": ([normal(0, 3), normal(0, 3)], {}),
    "no-columns": ([normal(3, 0), normal(3, 0)], {}),
}
CASES = [
    *(Case(OP, label, inputs, attributes) for label, (inputs, attributes) in _VARIANTS.items()),
    *(
        Case(f"{OP}Grad", label, [normal(len(inputs[0]), 1), *inputs], attributes)
        for label, (inputs, attributes) in _VARIANTS.items()
    ),
    Case(OP, "by-hand", [floats([[0.5, 3], [-2, 0]]), floats([[0, 0], [0, 0]])], expected=[[[2.625], [1.5]]]),
    Case(OP, "sum-beyond-half", [floats([[300, -300]]), floats([[0, 0]])], expected=[[[599]]]),
    Case(OP, "special", SPECIAL, expected=[[[nan], [inf], [inf], [0]]], smooth=False),
    *(
        Case(
            f"{OP}Grad",
            f"special-{sigma}",
            [floats([[2]] * 4), *SPECIAL],
            {"sigma": sigma},
            expected=[[[nan], [2], [-2], [0]]],
            smooth=False,
        )
        for sigma in (1.0, inf)
    ),
    Case(OP, "rank", [normal(4), normal(4)], error="X has shape [4], but needs rank 2 or more. Reshape [N] to [N, 1]."),
    Case(OP, "shape", [normal(4, 3), normal(4, 1)], error="Y has shape [4, 1], but needs X's shape, [4, 3]."),
    Case(
        OP,
        "weight-shape",
        [normal(2, 3), normal(2, 3), None, normal(3, 2)],
        error="OutsideWeight has shape [3, 2], but needs X's shape, [2, 3].",
    ),
    Case(OP, "sigma", [normal(2, 3), normal(2, 3)], {"sigma": -1.0}, error="sigma is -1, but must be greater than 0."),
]
