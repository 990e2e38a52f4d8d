"""Narrow, JoinThree and SplitThree: Cast, Concat and Split, in forms that take many weights in one launch.

Only the type of Like is read.
"""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Shape, Value, define, dims, idioms
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape

_WIDE = ("wide",)


def _check_axis(name: str, tensor: Any, axis: int) -> None:
    if axis not in (0, -1):
        raise InputError(f"axis is {axis}, but must be 0 or -1.")
    check_rank(name, tensor, 1, or_more=True)


def _check_join(like: Any, a: Any, b: Any, c: Any, axis: int) -> None:
    _check_axis("A", a, axis)
    check_same_shape("B", b, "A", a.shape)
    check_same_shape("C", c, "A", a.shape)


def _check_split(x: Any, axis: int) -> None:
    _check_axis("X", x, axis)
    if x.shape is not None and isinstance(x.shape[axis], int) and x.shape[axis] % 3:
        raise InputError(f"X has shape {dims.show(x.shape)}, which cannot be cut in three along axis {axis}.")


def _resized(x: Value, axis: int, times: int, over: int) -> Shape | None:
    if x.shape is None:
        return None
    sizes = list(x.shape)
    size = dims.quotient([sizes[axis], times], [over])
    sizes[axis] = dims.fresh() if size is None else size
    return tuple(sizes)


def _split(x: Value, axis: int) -> list[Value]:
    third = idioms.size_of(x, axis) / 3
    return x.builder.node("Split", [x, x.builder.vector(third, third, third)], {"axis": axis}, 3).outputs


NARROW = define(
    "Narrow",
    INTERNAL_DOMAIN,
    inputs=(Port("Like"), Port("X", types=_WIDE)),
    outputs=(Port("Out"),),
    check=lambda like, x: None,
    shapes=lambda like, x: [x.shape],
    reference=lambda like, x: [x],
    decompose=lambda like, x: [x],
    repeats=True,
)

JOIN_THREE = define(
    "JoinThree",
    INTERNAL_DOMAIN,
    inputs=(Port("Like"), *(Port(name, types=_WIDE) for name in "ABC")),
    outputs=(Port("Out"),),
    attributes={"axis": -1},
    check=_check_join,
    shapes=lambda like, a, b, c, axis: [_resized(a, axis, 3, 1)],
    reference=lambda like, *parts, axis: [np.concatenate(parts, axis)],
    decompose=lambda like, *parts, axis: [like.builder.Concat(*parts, axis=axis)],
    repeats=True,
)

SPLIT_THREE = define(
    "SplitThree",
    INTERNAL_DOMAIN,
    inputs=(Port("X"),),
    outputs=tuple(map(Port, "ABC")),
    attributes={"axis": -1},
    check=_check_split,
    shapes=lambda x, axis: [_resized(x, axis, 1, 3)] * 3,
    reference=lambda x, axis: np.split(x, 3, axis),
    decompose=_split,
    repeats=True,
)
