"""Linear interpolation along one axis, both ways as sums of a few lookups, so that neither needs a sort."""

from ort_ops.ir import Node, Value, dtypes, idioms
from ort_ops.ir.idioms import scalar, size_of

_MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")


def is_plainly_linear(node: Node) -> bool:
    """Whether a Resize is linear, and its scales are just the ratios of its sizes."""
    scales, sizes = (None if (each := node.optional(index)) is None or each.shape == (0,) else each for index in (2, 3))
    is_whole = scales is not None and scales.known is not None and not (scales.known % 1).any()
    return (
        (node.attribute("mode"), node.attribute("keep_aspect_ratio_policy")) == ("linear", "stretch")
        and node.attribute("coordinate_transformation_mode") in _MODES
        and not node.attribute("antialias")
        and (sizes is not None or is_whole)
    )


class Interpolation:
    """Output o lies at the input coordinate (o + shift) / scale - shift."""

    def __init__(self, node: Node, axis: int, outputs: Value) -> None:
        g, mode = node.builder, node.attribute("coordinate_transformation_mode")
        self._g, self._axis, self._after = g, axis, [None] * (idioms.static_rank(node.input(0)) - 1 - axis)
        self._inputs, self._outputs = scalar(size_of(node.input(0), axis)), scalar(outputs)
        above, below = (g.Max(n - int(mode == "align_corners"), 1) for n in (self._outputs, self._inputs))
        self._scale, self._reach = above.astype(dtypes.FLOAT) / below.astype(dtypes.FLOAT), (above + below - 1) / below
        self._shift = g.constant(0.5 * mode.endswith("half_pixel"))
        if mode == "pytorch_half_pixel":
            self._shift = g.Where(self._outputs > 1, self._shift, 0)

    def _coordinates(self, outputs: Value) -> Value:
        free = (outputs.astype(dtypes.FLOAT) + self._shift) / self._scale - self._shift
        return self._g.Min(self._g.Max(free, 0), (self._inputs - 1).astype(free))

    def forward(self, x: Value) -> Value:
        g, at = self._g, self._coordinates(idioms.arange(self._outputs))
        below, share = g.Floor(at).astype(dtypes.INT64), (at - g.Floor(at)).astype(x)[(..., *self._after)]
        low, high = (g.Gather(x, each, axis=self._axis) for each in (below, g.Min(below + 1, self._inputs - 1)))
        return low * (1 - share) + high * share

    def backward(self, d_y: Value) -> Value:
        g, inputs = self._g, idioms.arange(self._inputs).astype(dtypes.FLOAT)[:, None]
        first = g.Floor((inputs - 1 + self._shift) * self._scale - self._shift).astype(dtypes.INT64)
        outputs = g.Max(g.Min(first, self._outputs - 1), 0) + idioms.arange(self._reach * 2 + 2)
        weights = idioms.masked(g.Max(1 - abs(self._coordinates(outputs) - inputs), 0), outputs < self._outputs)
        weights = weights.astype(d_y)[(..., *self._after)]
        seen = g.Gather(d_y, g.Min(outputs, self._outputs - 1), axis=self._axis)
        return idioms.masked(seen * weights, weights > 0).sum(self._axis + 1)
