"""Turns the rows of a table into shapes. A shape is a family's keyword arguments."""

import inspect
import itertools
from typing import Any, NamedTuple

HUGE = 70_001  # beyond what 16 bits, or a CUDA grid's second axis, can count


class Row(NamedTuple):
    family: Any
    only: str | None  # one operator, where the others would take long and have no such threshold
    axes: dict  # a list holds the sizes to try, and keeps its axis from being set to 1


def at(family, only=None, **axes):
    return Row(family, only, axes)


def near(size, step=1):
    return [size - step, size, size + step]


def past(size, step=1):
    """For a threshold that is costly to reach: the last size before it, and the first after."""
    return [size, size + step]


def doublings(first, last, step=1):
    return [size for power in range((last // first).bit_length()) for size in past(first << power, step)]


def usual_sizes(family):
    parameters = inspect.signature(family).parameters.values()
    return {each.name: each.default for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}


def shapes_of(row):
    """Every combination of the row's sizes, and the last one again with each axis that it leaves fixed set to 1."""
    varied = {name: sizes for name, sizes in row.axes.items() if isinstance(sizes, list)}
    fixed = {**usual_sizes(row.family), **row.axes}
    shapes = [{**fixed, **dict(zip(varied, sizes, strict=True))} for sizes in itertools.product(*varied.values())]
    others = [name for name in usual_sizes(row.family) if name not in varied and fixed[name] != 1]
    return [*shapes, *({**shapes[-1], name: 1} for name in others)]


def degenerate_shapes(family):
    """Any axes set to 1; each axis empty; and each axis huge, alone and beside each other one."""
    usual = usual_sizes(family)
    ones = dict.fromkeys(usual, 1)
    shapes = [dict(zip(usual, sizes, strict=True)) for sizes in itertools.product(*({1, n} for n in usual.values()))]
    shapes += [{**usual, name: 0} for name in usual]
    return shapes + [{**ones, other: size, name: HUGE} for name in usual for other, size in usual.items()]
