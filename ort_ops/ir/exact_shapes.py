"""Shapes that take arithmetic, which ONNX's inference does only on numbers. These rules also take exact sizes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_ops.ir import contents, dims, sizes
from ort_ops.ir.sizes import Exact, Size, larger, smaller
from ort_ops.ir.value import Node, Value

Shapes = Sequence[Sequence[Exact]] | None


def shape_of(value: Value) -> list[Exact]:
    """Of a value whose sizes are known to be exact."""
    return list(value.shape)  # type: ignore[arg-type]


def has_shape(value: Value) -> bool:
    return value.container is None and sizes.are_exact(value.shape)


def _listed(node: Node, index: int, default: Any) -> Any:
    return default if node.optional(index) is None else contents.exact(node.input(index))


def slices(node: Node) -> dict[int, tuple[Exact, Exact, int]] | None:
    """For each axis that a Slice cuts: the first position, how many it takes, and the step."""
    shape, starts, ends = shape_of(node.input(0)), _listed(node, 1, None), _listed(node, 2, None)
    if starts is None or ends is None:
        return None
    axes, steps = _listed(node, 3, range(len(starts))), _listed(node, 4, [1] * len(starts))
    if axes is None or steps is None or not all(isinstance(each, int) for each in (*axes, *steps)) or 0 in steps:
        return None
    found = {}
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size, backwards = shape[axis], int(step < 0)
        start, end = (each + size if each < 0 else each for each in (start, end))
        if backwards and end >= 2**31 - 1:
            return None  # ONNX clamps this end, and ONNX Runtime takes it for "to the first"
        start, end = (smaller(larger(each, low), size - backwards) for each, low in ((start, 0), (end, -backwards)))
        length = larger(start - end if backwards else end - start, 0)
        found[axis % len(shape)] = start, sizes.ceiling(length, abs(step)), step
    return found


def margins(node: Node) -> dict[int, tuple[Exact, Exact]] | None:
    """What a Pad adds before and after, for each of its axes."""
    rank = len(shape_of(node.input(0)))
    amounts, axes = _listed(node, 1, None), _listed(node, 3, range(rank))
    if amounts is None or axes is None or len(amounts) != 2 * len(axes):
        return None
    return {range(rank)[axis]: (amounts[place], amounts[len(axes) + place]) for place, axis in enumerate(axes)}


def is_known_to_miss(gather: Node) -> bool:
    """Whether an index of a Gather is known, and out of range."""
    if not has_shape(gather.input(0)) or (indices := contents.exact(gather.input(1))) is None:
        return False
    size = shape_of(gather.input(0))[gather.attribute("axis")]
    return not all(-size <= index < size for index in np.array(indices, object).flat)


def _slice(node: Node, shape: list[Exact]) -> Shapes:
    cuts = slices(node)
    return None if cuts is None else [[cuts[axis][1] if axis in cuts else size for axis, size in enumerate(shape)]]


def _pad(node: Node, shape: list[Exact]) -> Shapes:
    added = margins(node)
    return None if added is None else [[sum(added.get(axis, ()), size) for axis, size in enumerate(shape)]]


def _concat(node: Node, shape: list[Exact]) -> Shapes:
    axis, parts = (
        range(len(shape))[node.attribute("axis")],
        [shape_of(value) for value in node.inputs if value is not None],
    )
    for part in parts:
        if dims.shapes_differ((*part[:axis], *part[axis + 1 :]), (*shape[:axis], *shape[axis + 1 :])):
            raise ValueError("the parts differ on another axis")
    return [[*shape[:axis], sum(part[axis] for part in parts), *shape[axis + 1 :]]]


def _split(node: Node, shape: list[Exact]) -> Shapes:
    axis, count = range(len(shape))[node.attribute("axis")], len(node.outputs)
    most = sizes.ceiling(shape[axis], count) if node.optional(1) is None else 0
    parts = _listed(node, 1, [most] * (count - 1) + [shape[axis] - most * (count - 1)])
    if parts is not None and dims.differ(sum(parts), shape[axis]):
        raise ValueError("the parts do not add up to the axis")
    return parts and [[*shape[:axis], part, *shape[axis + 1 :]] for part in parts]


def _tile(node: Node, shape: list[Exact]) -> Shapes:
    repeats = _listed(node, 1, None)
    return repeats and [[size * times for size, times in zip(shape, repeats, strict=True)]]


def _squeeze(node: Node, shape: list[Exact]) -> Shapes:
    return [[size for size in shape if size != 1]] if node.optional(1) is None else None


def _range(node: Node, shape: list[Exact]) -> Shapes:
    start, limit, step = (_listed(node, index, None) for index in range(3))
    if not sizes.are_exact([start, limit, step]) or step == 0:
        return None
    return [[sizes.ceiling(larger(limit - start if step > 0 else start - limit, 0), abs(step))]]


def _resize(node: Node, shape: list[Exact]) -> Shapes:
    axes, scales = node.attribute("axes") or range(len(shape)), node.optional(2)
    if node.attribute("keep_aspect_ratio_policy") != "stretch":
        return None
    if not (wanted := _listed(node, 3, None)):
        crops = node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
        if crops or scales is None or scales.known is None or not scales.known.size or (scales.known % 1).any():
            return None
        wanted = [shape[axis] * int(scale) for axis, scale in zip(axes, scales.known, strict=True)]
    for axis, size in zip(axes, wanted, strict=True):
        shape[axis] = size
    return [shape]


_RULES: dict[str, Callable[[Node, list[Exact]], Shapes]] = {
    "Concat": _concat,
    "Pad": _pad,
    "Range": _range,
    "Resize": _resize,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
}


def _holds_a_size(value: Value) -> bool:
    return any(
        isinstance(each, Size) for each in (*(value.shape or ()), *(() if value.known is None else value.known.flat))
    )


def infer(node: Node) -> bool:
    """Fill in the outputs, if a rule here is needed and can."""
    if node.domain or node.op_type not in _RULES:
        return False
    given = [value for value in node.inputs if value is not None]
    if not any(map(_holds_a_size, given)) or not all(map(has_shape, given)):
        return False
    if (shapes := _RULES[node.op_type](node, shape_of(given[0]))) is None:
        return False
    for output, shape in zip(node.outputs, shapes, strict=True):
        output.dtype, output.shape = given[0].dtype, tuple(shape)
    return True
