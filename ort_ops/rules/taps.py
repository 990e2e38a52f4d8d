"""Reads an image at real coordinates, in operators that can be differentiated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ort_ops.ir import Value, dtypes, idioms
from ort_ops.ir.idioms import size_of
from ort_ops.ir.windows import flatten_image

_CUBIC = -0.75


@dataclass
class Taps:
    """The pixels of one axis that each point reads, and their weights, both [..., taps]."""

    index: Value
    weight: Value

    def zero_outside(self, size: Value) -> "Taps":
        inside = (self.index >= 0) & (self.index < size)
        return Taps(self.index, idioms.masked(self.weight, inside)).clamped(size)

    def clamped(self, size: Value) -> "Taps":
        g = size.builder
        return Taps(g.Max(g.Min(self.index, size - 1), 0), self.weight)

    def reflected(self, size: Value, about_centres: bool) -> "Taps":
        g = size.builder
        period = g.Max((size - int(about_centres)) * 2, 1)
        phase = g.Mod(self.index, period)
        return Taps(g.Where(phase < size, phase, period - phase - int(not about_centres)), self.weight)


def taps(coordinate: Value, mode: str) -> Taps:
    g, point = coordinate.builder, coordinate[..., None]
    if mode == "nearest":
        return Taps(g.Round(point).astype(dtypes.INT64), idioms.ones_like(point))
    floor = g.Floor(point)
    t, first = point - floor, floor.astype(dtypes.INT64)
    if mode == "linear":
        return Taps(first + np.arange(2), g.Concat(1 - t, t, axis=-1))

    def near(distance: Value) -> Value:
        return (distance * (_CUBIC + 2) - (_CUBIC + 3)) * distance * distance + 1

    def far(distance: Value) -> Value:
        return (((distance - 5) * distance + 8) * distance - 4) * _CUBIC

    return Taps(first + np.arange(-1, 3), g.Concat(far(1 + t), near(t), near(1 - t), far(2 - t), axis=-1))


def weighted_pixels(x: Value, image_of_point: Value, per_axis: Sequence[Taps]) -> Value:
    """Each tap's share of each point, as [..., taps, C], from images [N, C, ...]. Their sum is the sample."""
    g = x.builder
    index, weight = image_of_point[..., None], g.operand([1], like=x)
    for axis, along in enumerate(per_axis):
        index = _merge_last_axes(index[..., None] * size_of(x, 2 + axis) + along.index[..., None, :])
        weight = _merge_last_axes(weight[..., None] * along.weight[..., None, :])
    return g.Flatten(flatten_image(x).transpose(0, 2, 1), axis=2)[index] * weight[..., None]


def _merge_last_axes(x: Value) -> Value:
    return x.reshape(idioms.shape_of(x, 0, -2), size_of(x, -2) * size_of(x, -1))
