"""Conv, ConvTranspose and Col2Im, in any number of dimensions."""

from ort_ops.errors import GradientError
from ort_ops.ir import Gradients, Node, Value, contents, idioms, rule, windows
from ort_ops.ir.idioms import reshape_like, shape_of, size_of
from ort_ops.ir.windows import Windows, flatten_image
from ort_ops.ops.sum_to_shape import sum_to_shape


def sum_per_channel(x: Value) -> Value:
    """[N, C, ...] summed to [C]."""
    return sum_to_shape(flatten_image(x), x.builder.vector(size_of(x, 1), 1)).reshape(size_of(x, 1))


@rule("Conv")
def conv(node: Node, dy: Value) -> Gradients:
    x, kernel, groups = node.input(0), node.input(1), node.attribute("group")
    geometry = windows.of_node(node, x, dy, shape_of(kernel, 2))
    return [
        lambda: geometry.spread(dy, kernel, groups),
        lambda: geometry.kernel_gradient(x, dy, kernel, groups),
        lambda: sum_per_channel(dy),
    ]


@rule("ConvTranspose")
def conv_transpose(node: Node, dy: Value) -> Gradients:
    g, x, kernel, groups = node.builder, node.input(0), node.input(1), node.attribute("group")
    geometry = windows.of_node(node, dy, x, shape_of(kernel, 2))
    extra = node.attribute("output_padding") or [0] * geometry.rank
    pads = contents.integers(g.vector(geometry.before, geometry.after))
    if node.attribute("output_shape") or node.attribute("auto_pad").startswith("SAME"):
        total = geometry.covered + extra - geometry.image
        windows.share_padding(geometry, total, odd_goes_after=node.attribute("auto_pad") == "SAME_UPPER")
        pads = None

    def d_x() -> Value:
        attributes = {"strides": geometry.strides, "dilations": geometry.dilations, "group": groups}
        if pads is not None and all(amount < stride for amount, stride in zip(extra, geometry.strides, strict=True)):
            return g.Conv(dy, kernel, pads=pads, **attributes)
        after = geometry.covered - geometry.image - geometry.before
        return g.Conv(idioms.pad(dy, geometry.before, after, range(2, 2 + geometry.rank)), kernel, **attributes)

    return [d_x, lambda: geometry.kernel_gradient(dy, x, kernel, groups), lambda: sum_per_channel(dy)]


@rule("Col2Im")
def col2im(node: Node, dy: Value) -> Gradients:
    g, image, block = node.builder, node.input(1), node.input(2)
    if not image.shape or not isinstance(rank := image.shape[0], int):
        raise GradientError("the length of image_shape is unknown; declare it")
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = node.attribute("pads") or [0] * (2 * rank)
    before, after = g.vector(pads[:rank]), g.vector(pads[rank:])
    count = (image + before + after - (block - 1) * dilations - 1) / strides + 1
    patches = Windows(image, count, block, strides, dilations, before, after).patches(dy)
    return [reshape_like(patches.transpose(2, 3, 0, 1), node.input(0))]
