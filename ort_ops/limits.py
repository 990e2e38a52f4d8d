"""The sizes and depths past which input is refused. docs/backends.md lists them."""

import math
from collections.abc import Iterable

from ort_ops.errors import InputError

MOST_AXES = 64  # NumPy's own limit
LARGEST_CONSTANT = 2**36  # elements of a tensor that a model computes from constants alone
MOST_MADE_UP = 2**30  # elements of the inputs that we invent in order to try a model
DEEPEST_SUBGRAPH = 32  # protobuf reads no deeper
DEEPEST_LOOP = 8  # the work of inferring shapes doubles with each level
DEEPEST_CALL = 64
MOST_INLINED = 10**6  # nodes that calls of local functions stand for
DEEPEST_LIST = 32
LONGEST_ROW = 2**24  # characters in a row of a CSV
MOST_EMPTY = 2**24  # entries of an array that holds nothing, such as [n, 0]


def extent(sizes: Iterable[int]) -> int:
    """The number of elements, were no axis empty. A loop over [10**11, 0] is as long as one over [10**11]."""
    return math.prod(max(size, 1) for size in sizes)


def check_nesting(nested: object, label: str) -> None:
    """Follows the first entries, as NumPy does to find a shape. A list that holds itself has no end."""
    for _ in range(DEEPEST_LIST + 1):
        if not isinstance(nested, list | tuple) or not nested:
            return
        nested = nested[0]
    raise InputError(f"{label} nests lists more than {DEEPEST_LIST} deep, which is the limit. Does it hold itself?")
