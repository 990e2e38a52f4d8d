"""What the specifications of Conv2d and MaxPool2d share: windows over images [N, H, W, C]."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Value, dims, idioms, sizes
from ort_ops.ir.dims import Dim, Shape, Symbol
from ort_ops.ir.windows import Windows

SPACING = {"strides": [1, 1], "dilations": [1, 1], "pads": [0, 0, 0, 0]}
TO_FIRST, TO_LAST = (0, 3, 1, 2), (0, 2, 3, 1)


def check_list(name: str, values: Sequence[int], length: int, least: int) -> None:
    if len(values) != length or not all(least <= value <= 2**28 for value in values):
        raise InputError(f"{name} is {dims.show(values)}, but needs {length} entries from {least} to 2^28.")


@dataclass(frozen=True)
class Spacing:
    strides: list[int]
    dilations: list[int]
    pads: list[int]

    def __post_init__(self) -> None:
        check_list("strides", self.strides, 2, 1)
        check_list("dilations", self.dilations, 2, 1)
        check_list("pads", self.pads, 4, 0)

    def _count(self, axis: int, size: Dim, taps: Dim) -> Dim:
        if not isinstance(taps, int):
            return dims.fresh()
        extent, padding = (taps - 1) * self.dilations[axis] + 1, self.pads[axis] + self.pads[axis + 2]
        stride = self.strides[axis]
        if not sizes.is_exact(size):
            assert isinstance(size, Symbol)
            # Equal formulas get equal names, which proves that a shortcut fits its block.
            keeps_size = stride == 1 and padding == extent - 1
            return size if keeps_size else Symbol(f"?({size.name}{padding - extent:+})/{stride}")
        if extent > size + padding:
            raise InputError(
                f"A window spans {extent}, but the padded image only {size + padding}. Use a larger image."
            )
        return (size + padding - extent) // stride + 1

    def output_shape(self, image: Shape, kernel: Sequence[Dim], channels: Dim) -> Shape:
        return (image[0], *(self._count(axis, image[1 + axis], kernel[axis]) for axis in (0, 1)), channels)

    def pad(self, x: np.ndarray, fill: float = 0) -> np.ndarray:
        return np.pad(x, [(0, 0), self.pads[::2], self.pads[1::2], (0, 0)], constant_values=fill)

    def crop(self, x: np.ndarray) -> np.ndarray:
        return x[:, self.pads[0] : x.shape[1] - self.pads[2], self.pads[1] : x.shape[2] - self.pads[3]]

    def views(self, padded: np.ndarray, kernel: Sequence[int]) -> Iterator[np.ndarray]:
        """For each tap, a view of what it sees in all windows."""
        (down, across), (tall, wide) = self.strides, self.dilations
        height, width = padded.shape[1] - (kernel[0] - 1) * tall, padded.shape[2] - (kernel[1] - 1) * wide
        for r, s in np.ndindex(*kernel):
            yield padded[:, r * tall : r * tall + height : down, s * wide : s * wide + width : across]

    def windows(self, sides: Value, kernel: Any) -> Windows:
        """Over an image of this height and width."""
        g, image = sides.builder, sides.reshape(2)
        kernel, before, after = g.vector(kernel).reshape(2), g.vector(self.pads[:2]), g.vector(self.pads[2:])
        count = (image + before + after - (kernel - 1) * self.dilations - 1) / self.strides + 1
        return Windows(image, count, kernel, self.strides, self.dilations, before, after)


def as_planes(x: Value) -> Value:
    """[N, H, W, C] as wide [N, C, H, W]."""
    return idioms.with_rank(idioms.widen(x), 4).transpose(*TO_FIRST)
