"""A convolution of many channels as matrix products over the whole batch, on images [N, H, W, C].

ONNX Runtime's Conv takes one image at a time, which leaves a deep layer's products too narrow to be fast.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ort_ops.ir import Value, contents, idioms
from ort_ops.ir.idioms import arange, product, reshape_like, shape_of, size_of
from ort_ops.ir.windows import Windows
from ort_ops.ops.image_windows import Spacing

WIDE = 64
_TILE, _FEWEST_PIXELS, _CHANNELS_A_PIXEL, _PIXELS_IF_UNKNOWN = 4, 49, 4, 64


def _constant(matrix: np.ndarray, like: Value) -> Value:
    """Of rows, which are small enough for the graph to see that two such matrices are the same."""
    return like.builder.Concat(*(row[None] for row in matrix), axis=0)


def _rows(x: Value) -> Value:
    return x.reshape(product(shape_of(x, 0, -1)), size_of(x, -1))


def _with_zero_row(rows: Value) -> Value:
    return rows.builder.Concat(rows, idioms.full(rows.builder.vector(1, size_of(rows, 1)), 0, rows), axis=0)


def sum_of_rows(x: Value) -> Value:
    """Over the first axis, as a product: ReduceSum takes several times as long."""
    g = x.builder
    return (idioms.full(g.vector(1, size_of(x, 0)), 1, x) @ g.Flatten(x)).reshape(shape_of(x, 1))


def _unfold(x: Value, windows: Windows) -> Value:
    """What each tap sees, as [taps, all windows and a last one of zeros, channels]."""
    g, images, positions, area = x.builder, size_of(x, 0), windows.positions()[:, None], product(windows.image)
    numbers = g.Where(positions < area, positions + arange(images)[:, None] * area, images * area)
    last = g.Expand(images * area, g.vector(size_of(positions, 0), 1))
    return _with_zero_row(_rows(x))[g.Concat(g.Flatten(numbers), last, axis=1)]


def _fold(seen: Value, windows: Windows, images: Value) -> Value:
    """The gradient of `_unfold`, whose last window must hold zeros. Each pixel gathers its few terms."""
    g, kernel, count = seen.builder, contents.integers(windows.kernel), product(windows.count)
    tap, window, is_inside = g.constant(0), g.constant(0), g.constant(True)
    overlaps = [-(-size // stride) for size, stride in zip(kernel, windows.strides, strict=True)]
    for axis, stride in enumerate(windows.strides):
        sizes: list[Any] = [1] * 5
        sizes[axis], sizes[3 + axis] = overlaps[axis], windows.image[axis]
        place = arange(windows.image[axis]) + windows.before[axis]
        at = (place / stride - np.arange(overlaps[axis])[:, None]).reshape(*sizes)
        sizes[axis] = 1
        offset = place.reshape(*sizes) - at * stride
        tap, window = tap * kernel[axis] + offset, window * windows.count[axis] + at
        is_inside = is_inside & (offset < kernel[axis]) & (at >= 0) & (at < windows.count[axis])
    numbers = g.Where(
        is_inside, tap * size_of(seen, 1) + window + arange(images)[:, None, None] * count, images * count
    )
    terms = _rows(seen)[numbers.reshape(overlaps[0] * overlaps[1], images * product(windows.image))]
    return (terms if overlaps == [1, 1] else sum_of_rows(terms)).reshape(images, windows.image, size_of(seen, 2))


@dataclass
class Pointwise:
    """A 1x1 filter. A later pass shares what the output and the gradients both compute."""

    x: Value
    w: Value
    windows: Windows

    def output(self) -> Value:
        y = self.x.builder.Gemm(_rows(self.x), self.x.builder.Flatten(self.w), transB=1)
        return y.reshape(shape_of(self.x, 0, 3), size_of(self.w, 0))

    def gradients(self, dy: Value) -> tuple[Value, Value]:
        g, dy = dy.builder, _rows(dy)
        return reshape_like(dy @ g.Flatten(self.w), self.x), reshape_like(g.Gemm(dy, _rows(self.x), transA=1), self.w)


class ByTaps(Pointwise):
    """One product for each tap."""

    def _from_filter(self) -> np.ndarray:
        # As a product, a transpose of the filters runs on all threads, and in a fraction of the time.
        return np.eye(math.prod(contents.integers(self.windows.kernel)), dtype=np.float32)

    def _filters(self) -> Value:
        """As [taps, filters, channels]."""
        matrix = self._from_filter()
        filters = self.w.builder.Gemm(_constant(matrix, self.w), self.w.reshape(-1, matrix.shape[1]), transB=1)
        return filters.reshape(len(matrix), shape_of(self.w, 0, 2))

    def _filter_gradient(self, dy: Value, image: Value) -> Value:
        g, matrix = dy.builder, _constant(self._from_filter(), dy)
        return reshape_like(g.Gemm(g.Flatten(dy.transpose(0, 2, 1) @ image), matrix, transA=1), self.w)

    def output(self) -> Value:
        y = sum_of_rows(_unfold(self.x, self.windows) @ self._filters().transpose(0, 2, 1))
        return y[:-1].reshape(size_of(self.x, 0), self.windows.count, size_of(self.w, 0))

    def gradients(self, dy: Value) -> tuple[Value, Value]:
        dy = _with_zero_row(_rows(dy))[None]
        d_x = _fold(dy @ self._filters(), self.windows, size_of(self.x, 0))
        return d_x, self._filter_gradient(dy, _unfold(self.x, self.windows))


def _winograd_matrices() -> list[np.ndarray]:
    """F(4x4, 3x3) of Lavin and Gray, by Toom-Cook, for flat tiles: from the output, the filter and the image."""
    points = np.array([0, 0.625, -0.625, 1.5, -1.5])  # these round less than the usual 1 and 2

    def values(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])  # the last is at infinity

    matrices = values(_TILE), values(3), np.linalg.inv(values(_TILE + 2)).T
    return [np.kron(each, each).astype(np.float32) for each in matrices]


_FROM_OUTPUT, _FROM_FILTER, _FROM_IMAGE = _winograd_matrices()


def _mixed(matrix: np.ndarray, seen: Value) -> Value:
    return (_constant(matrix, seen) @ seen.builder.Flatten(seen)).reshape(len(matrix), shape_of(seen, 1))


class Winograd(ByTaps):
    """A quarter of the multiplications and of the memory, for 3x3 filters: one product for each entry of a tile."""

    def _from_filter(self) -> np.ndarray:
        return _FROM_FILTER

    def _tiles(self) -> tuple[Windows, Windows]:
        """Over the image, and over the output."""
        g, windows = self.x.builder, self.windows
        count, none = (windows.count + (_TILE - 1)) / _TILE, g.vector(0, 0)
        tiles = replace(windows, count=count, kernel=g.vector([_TILE + 2] * 2), strides=[_TILE] * 2)
        return tiles, replace(tiles, image=windows.count, kernel=g.vector([_TILE] * 2), before=none)

    def output(self) -> Value:
        over_image, over_output = self._tiles()
        products = _mixed(_FROM_IMAGE, _unfold(self.x, over_image)) @ self._filters().transpose(0, 2, 1)
        return _fold(_mixed(_FROM_OUTPUT.T, products), over_output, size_of(self.x, 0))

    def gradients(self, dy: Value) -> tuple[Value, Value]:
        over_image, over_output = self._tiles()
        dy = _mixed(_FROM_OUTPUT, _unfold(dy, over_output))
        d_x = _fold(_mixed(_FROM_IMAGE.T, dy @ self._filters()), over_image, size_of(self.x, 0))
        return d_x, self._filter_gradient(dy, _mixed(_FROM_IMAGE, _unfold(self.x, over_image)))


def wide_convolution(x: Value, w: Value, spacing: Spacing, group: int) -> Pointwise | None:
    """The way to compute it, or None if Conv is the better one."""
    sizes = contents.integers(shape_of(w))
    if sizes is None or min(sizes[:2]) < WIDE or group != 1 or spacing.dilations != [1, 1]:
        return None
    windows = spacing.windows(shape_of(x, 1, 3), sizes[2:])
    if spacing.strides != [1, 1]:
        return ByTaps(x, w, windows)
    if sizes[2:] == [1, 1] and not any(spacing.pads):
        return Pointwise(x, w, windows)
    (pixels,) = contents.integers(product(windows.count)) or [_PIXELS_IF_UNKNOWN]
    # A tile's filters are four times as large, which few pixels do not repay.
    if pixels < _FEWEST_PIXELS or pixels * _CHANNELS_A_PIXEL < max(sizes[:2]):
        return ByTaps(x, w, windows)
    return Winograd(x, w, windows) if sizes[2:] == [3, 3] else None
