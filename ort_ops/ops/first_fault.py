"""FirstFault: one check's part of a step's status.

Status is [code, i, Found[i], Other[i]] for the first i at which Bad is true, with 0 for an entry that is
not there. If there is no such i, it is Otherwise.
"""

from typing import Any

import numpy as np

from ort_ops.ir import Value, define, dtypes, idioms
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape


def _check(otherwise: Any, bad: Any, found: Any, other: Any, code: int) -> None:
    check_same_shape("Otherwise", otherwise, "Status", (4,))
    for name, vector in (("Bad", bad), ("Found", found), ("Other", other)):
        check_rank(name, vector, 1)


def _reference(otherwise: np.ndarray, bad: np.ndarray, found: Any, other: Any, code: int) -> list[np.ndarray]:
    for first in np.flatnonzero(bad)[:1]:
        evidence = (0 if vector is None or first >= len(vector) else vector[first] for vector in (found, other))
        return [np.array([code, first, *evidence], np.float64)]
    return [otherwise]


def _decompose(otherwise: Value, bad: Value, found: Value, other: Value | None, code: int) -> list[Value]:
    # The place after the last stands for "none". Infinity would not do: CUDA's ReduceMin never gives it.
    g, size = bad.builder, idioms.size_of(bad, 0)
    end = size.astype(dtypes.DOUBLE)
    places = g.Where(bad, idioms.arange(size).astype(dtypes.DOUBLE), end)
    first = g.ReduceMin(g.Concat(places, end, axis=0), keepdims=1)

    def entry(vector: Value | None) -> Any:
        if vector is None:
            return np.zeros(1)
        padded = g.Concat(vector.astype(dtypes.DOUBLE), np.zeros(1), axis=0)
        return padded[g.Min(first.astype(dtypes.INT64), idioms.size_of(vector, 0))]

    fault = g.Concat(np.array([float(code)]), first, entry(found), entry(other), axis=0)
    return [g.Where(first < end, fault, otherwise.astype(dtypes.DOUBLE))]


FIRST_FAULT = define(
    "FirstFault",
    INTERNAL_DOMAIN,
    inputs=(
        Port("Otherwise"),
        Port("Bad", types=("bool",)),
        Port("Found", types=("T", "int64")),
        Port("Other", optional=True, types=("T", "int64")),
    ),
    outputs=(Port("Status"),),
    attributes={"code": 1},
    check=_check,
    shapes=lambda *inputs, code: [(4,)],
    reference=_reference,
    decompose=_decompose,
)
