"""The geometry of a window that slides over spatial axes, as in convolution and pooling."""

from dataclasses import dataclass
from typing import Any

from ort_ops.errors import GradientError
from ort_ops.ir import contents, dtypes, idioms
from ort_ops.ir.idioms import reshape_like, shape_of, size_of
from ort_ops.ir.value import Node, Value

MOST_TAPS = 256  # of a pooling window that is treated as a convolution's kernel


@dataclass
class Windows:
    """Each field has one entry per spatial axis; the values are int64 vectors."""

    image: Value  # the sizes slid over
    count: Value  # how many windows fit
    kernel: Value
    strides: Any
    dilations: Any
    before: Value  # padding
    after: Value

    @property
    def rank(self) -> int:
        return len(self.strides)

    @property
    def covered(self) -> Value:
        """The distance from the first window's start to the last one's end."""
        return (self.count - 1) * self.strides + (self.kernel - 1) * self.dilations + 1

    def coordinates(self, axis: int) -> Value:
        """Where each tap of each window falls on one axis, as [kernel, count]."""
        taps = idioms.arange(self.kernel[axis]) * self.dilations[axis] - self.before[axis]
        return taps[:, None] + idioms.arange(self.count[axis]) * self.strides[axis]

    def membership(self, axis: int) -> Value:
        """Whether each window holds each place on one axis, as [count, image]."""
        starts = idioms.arange(self.count[axis]) * self.strides[axis] - self.before[axis]
        offsets, dilation = idioms.arange(self.image[axis]) - starts[:, None], self.dilations[axis]
        taps = offsets / dilation
        return (offsets >= 0) & (taps < self.kernel[axis]) & (taps * dilation).equal(offsets)

    def placed_coordinates(self, axis: int) -> Value:
        """The same, in a shape that broadcasts to [*kernel, *count]."""
        sizes: list[Any] = [1] * (2 * self.rank)
        sizes[axis], sizes[self.rank + axis] = self.kernel[axis], self.count[axis]
        return self.coordinates(axis).reshape(*sizes)

    def pixels_seen(self, with_padding: bool) -> Value:
        """For each window, how many of its taps fall on the image, but at least 1."""
        total = self.image.builder.constant(1)
        for axis in range(self.rank):
            low: Any = 0
            coordinates, high = self.coordinates(axis), self.image[axis]
            if with_padding:
                low, high = -self.before[axis], high + self.after[axis]
            total = total[..., None] * ((coordinates >= low) & (coordinates < high)).astype(dtypes.INT64).sum(0)
        return total.builder.Max(total, 1)

    def positions(self) -> Value:
        """The flat position of each tap of each window, as [taps, windows]. Padding is one past the end."""
        g = self.image.builder
        flat, inside = g.constant(0), g.constant(True)
        for axis in range(self.rank):
            coordinates, size = self.placed_coordinates(axis), self.image[axis]
            flat, inside = flat * size + coordinates, inside & (coordinates >= 0) & (coordinates < size)
        chosen = g.Where(inside, flat, idioms.product(self.image))
        return chosen.reshape(idioms.product(self.kernel), idioms.product(self.count))

    def patches(self, x: Value) -> Value:
        """What each tap of each window sees of [N, C, ...], as [taps, windows, N, C]."""
        return idioms.pad(flatten_image(x).transpose(2, 0, 1), [0], [1], [0])[self.positions()]

    def kernel_gradient(self, image: Value, per_window: Value, kernel: Value, groups: int) -> Value:
        """One matrix product per tap and group, over all windows of all images."""
        patches = self.patches(image)
        taps, rows = size_of(patches, 0), size_of(patches, 1) * size_of(patches, 2)
        seen = patches.reshape(taps, rows, groups, size_of(kernel, 1)).transpose(0, 2, 1, 3)
        # Of equal rank: ONNX Runtime's optimiser crashes on fusing this transpose into a product of two ranks.
        weights = flatten_image(per_window).transpose(1, 2, 0).reshape(1, groups, size_of(kernel, 0) / groups, rows)
        return reshape_like((weights @ seen).transpose(1, 2, 3, 0), kernel)

    def spread(self, per_window: Value, kernel: Value, groups: int = 1) -> Value:
        """The transposed convolution, in the size of the image."""
        g, before = per_window.builder, contents.integers(self.before)
        attributes = {"strides": self.strides, "dilations": self.dilations, "group": groups}
        extra = contents.integers(self.image + self.before * 2 - self.covered)
        if extra is None and set(self.strides) == {1} and before == contents.integers(self.after):
            extra = [0] * self.rank
        fits = extra and all(0 <= amount < stride for amount, stride in zip(extra, self.strides, strict=True))
        if fits and before is not None:
            return g.ConvTranspose(per_window, kernel, pads=before * 2, output_padding=extra, **attributes)
        whole = g.ConvTranspose(per_window, kernel, **attributes)
        return idioms.pad(whole, -self.before, self.image + self.before - self.covered, range(2, 2 + self.rank))


def flatten_image(x: Value) -> Value:
    """[N, C, ...] as [N, C, positions]."""
    return x.reshape(shape_of(x, 0, 2), idioms.product(shape_of(x, 2)))


def spatial_rank(node: Node) -> int:
    stated = node.attribute("kernel_shape") or node.attribute("strides") or node.attribute("dilations")
    ranks = [value.rank for value in node.inputs[:2] if value is not None and value.rank is not None]
    return len(stated) if stated else (ranks[0] if ranks else idioms.static_rank(node.input(0))) - 2


def of_node(node: Node, image: Value, windows: Value, kernel: Value) -> Windows:
    """The geometry that a node's attributes give, between tensors laid out as [N, C, ...]."""
    g, rank = node.builder, spatial_rank(node)
    pads = node.attribute("pads") or [0] * (2 * rank)
    if node.attribute("auto_pad") == "VALID":
        pads = [0] * (2 * rank)

    def sizes(tensor: Value) -> Value:
        return shape_of(tensor, 2).reshape(rank)

    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    before, after = g.constant(pads[:rank], dtypes.INT64), g.constant(pads[rank:], dtypes.INT64)
    kernel = g.vector(node.attribute("kernel_shape") or kernel)
    result = Windows(sizes(image), sizes(windows), kernel.reshape(rank), strides, dilations, before, after)
    if node.attribute("auto_pad") in ("SAME_UPPER", "SAME_LOWER"):
        if node.op_type != "ConvTranspose":
            _refuse_skipped_borders(result)
        share_padding(result, result.covered - result.image, odd_goes_after=node.attribute("auto_pad") == "SAME_UPPER")
    return result


def _refuse_skipped_borders(windows: Windows) -> None:
    """Where SAME windows leave two or more elements uncovered, ONNX Runtime's kernels each crop differently."""
    uncovered = contents.integers(windows.image - windows.covered)
    kernel = contents.integers(windows.kernel) or [1] * windows.rank
    if uncovered is None:
        uncovered = [stride - size for stride, size in zip(windows.strides, kernel, strict=True)]
    if max(uncovered) > 1:
        raise GradientError(
            "runtimes disagree on SAME padding where the stride outruns the kernel; give `pads` instead"
        )


def share_padding(windows: Windows, total: Value, odd_goes_after: bool) -> None:
    total = total.builder.Max(total, 0)
    windows.before = total / 2 if odd_goes_after else total - total / 2
    windows.after = total - windows.before
