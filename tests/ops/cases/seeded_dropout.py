from tests.ops.cases import Case, floats, integers, normal

OP = "SeededDropout"
KEYS = {"keys": [2**29 - 1 - 7919 * index**3 for index in range(16)]}
CASES = [
    Case(OP, "plain", [normal(2, 5), integers(3), floats(0.4)], KEYS),
    Case(
        OP,
        "keys",
        [normal(2), integers(0), floats(0.5)],
        {"keys": [1]},
        error="keys must be 16 integers from 0 to 2^29 - 1.",
    ),
]
