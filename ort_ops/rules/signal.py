"""Fourier transforms. Complex numbers are pairs on the last axis."""

from ort_ops.errors import GradientError
from ort_ops.ir import Gradients, Node, Value, contents, expansion, idioms, rule
from ort_ops.ir.idioms import size_of


def _transform(x: Value, axis: Value, length: Value | None = None, **attributes: int) -> Value:
    g = x.builder
    if g.opsets[""] >= 20:
        return g.DFT(x, length, axis, **attributes)
    if (number := contents.integers(axis)) is None:
        raise GradientError("its axis is unknown")
    return g.DFT(x, length, axis=number, **attributes)


def _fit(x: Value, axis: Value, size: Value) -> Value:
    """Crop or pad the end of an axis."""
    return idioms.pad(x, [0], size - idioms.shape_of(x)[axis], axis)


@rule("DFT")
def dft(node: Node, dy: Value) -> Gradients:
    g, x, inverse = node.builder, node.input(0), node.attribute("inverse")
    axis = g.constant(node.attribute("axis", -2)) if node.optional(2) is None else idioms.scalar(node.input(2))
    given = idioms.shape_of(x)[axis]
    if inverse:
        length = idioms.shape_of(dy)[axis]
        d_x = _transform(dy, axis) / length.astype(dy)
        if node.attribute("onesided"):
            # Each frequency stands for its mirror image too, unless it is its own.
            frequency = idioms.arange(length)
            copies = (frequency > 0).astype(dy) + (frequency * 2 < length).astype(dy)
            copies = idioms.masked(copies, frequency * 2 <= length)
            behind = g.Where(axis < 0, -1 - axis, idioms.rank_of(x) - 1 - axis)
            d_x *= copies.reshape(length, idioms.repeated(1, g.vector(behind)))
    else:
        length = given if node.optional(1) is None else idioms.scalar(node.input(1)).astype(given)
        d_x = _transform(_fit(dy, axis, length), axis, inverse=1) * length.astype(dy)
    return [_fit(d_x, axis, given)[..., : size_of(x, -1)]]


@expansion("STFT")
def stft(node: Node) -> list[Value]:
    g, signal, window = node.builder, node.input(0), node.optional(2)
    step, length = g.vector(node.input(1)), g.vector(node.input(3)) if window is None else size_of(window, 0)
    starts = idioms.arange((size_of(signal, 1) - length) / step + 1) * step
    frames = (signal[..., None] if signal.rank == 2 else signal)[:, starts[:, None] + idioms.arange(length)]
    frames = frames if window is None else frames * window[:, None]
    return [_transform(frames, g.constant(2), onesided=node.attribute("onesided"))]
