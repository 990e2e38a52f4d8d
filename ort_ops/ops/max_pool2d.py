"""MaxPool2d: max pooling of channels-last images, which may go through BatchNorm and Relu on their way in."""

from dataclasses import asdict
from typing import Any

import ml_dtypes
import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, contents, define, dims, dtypes, idioms, rule
from ort_ops.ir.idioms import shape_of, size_of
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape
from ort_ops.ir.windows import flatten_image
from ort_ops.ops import batch_norm as norm
from ort_ops.ops.image_windows import SPACING, TO_FIRST, TO_LAST, Spacing, as_planes, check_list

NO_TAP = 255  # in Argmax, for a window with nothing above the lowest number
_GRAD_VECTORS = ("Scale", "Mean", "Variance", "dScale", "dBias")
_ATTRIBUTES = {"kernel_shape": [1, 1], **SPACING, "epsilon": norm.EPSILON}


def _pooled_shape(image: Shape, kernel_shape: list[int], **spacing: Any) -> Shape:
    slide = Spacing(**spacing)
    check_list("kernel_shape", kernel_shape, 2, 1)
    if kernel_shape[0] * kernel_shape[1] > NO_TAP:
        raise InputError(f"kernel_shape is {dims.show(kernel_shape)}, but may hold only 255 elements. Use MaxPool.")
    if any(amount >= taps for amount, taps in zip(slide.pads, kernel_shape * 2, strict=True)):
        raise InputError(f"pads is {dims.show(slide.pads)}, but must be less than kernel_shape.")
    return slide.output_shape(image, kernel_shape, image[3])


def _shapes(x: Any, *vectors: Any, epsilon: float, relu: int, **window: Any) -> list[Shape]:
    check_rank("X", x, 4)
    norm.check_norm(x, *vectors)
    return [_pooled_shape(x.shape or dims.unknown(4), **window)] * 3


def _shapes_grad(dy: Any, argmax: Any, sizes: Any, x: Any, *vectors: Any, epsilon: float, **window: Any) -> list[Shape]:
    check_rank("dY", dy, 4)
    check_same_shape("Shape", sizes, "an image shape", (4,))
    known = contents.entries(sizes) if isinstance(sizes, Value) else sizes.tolist()
    image = tuple(dims.fresh() if size is None else size for size in ([None] * 4 if known is None else known))
    check_same_shape("dY", dy, "the output", _pooled_shape(image, **window))
    check_same_shape("Argmax", argmax, "dY", dy.shape)
    check_same_shape("X", x, "the image", image)
    norm.check_vectors("dY", dy, **dict(zip(_GRAD_VECTORS, vectors, strict=True)))
    if x is not None and any(vector is None for vector in vectors[3:]):
        raise InputError("X needs dScale and dBias, but one is missing.")
    return [image]


def _reference(x: np.ndarray, *vectors: Any, kernel_shape: list[int], epsilon: float, relu: int, **spacing: Any) -> Any:
    slide, lowest = Spacing(**spacing), np.finfo(x.dtype).min
    keys = np.fmax(norm.normalised(x, vectors, epsilon), lowest)
    keys, seen = (np.stack(list(slide.views(slide.pad(each, lowest), kernel_shape))) for each in (keys, x))
    y, argmax = keys.max(0), keys.argmax(0)
    found, chosen = y > lowest, np.take_along_axis(seen, argmax[None], 0)[0]
    return [np.where(found & (y < 0) & bool(relu), 0, y), np.where(found, argmax, NO_TAP), np.where(found, chosen, 0)]


def _with_statistics(d_x: Any, x: Any, vectors: Any, epsilon: float) -> list[Any]:
    return [d_x if x is None else d_x + norm.through_statistics(x, vectors, epsilon)]


def _reference_grad(
    dy: Any, argmax: Any, sizes: Any, x: Any, *vectors: Any, kernel_shape: list[int], epsilon: float, **spacing: Any
) -> Any:
    slide = Spacing(**spacing)
    d_x = slide.pad(np.zeros(sizes))
    for tap, view in enumerate(slide.views(d_x, kernel_shape)):
        view += np.where(argmax == tap, dy, 0)
    return _with_statistics(slide.crop(d_x), x, vectors, epsilon)


def _decompose(x: Value, *vectors: Any, kernel_shape: list[int], epsilon: float, relu: int, **spacing: Any) -> Any:
    g, slide, x = x.builder, Spacing(**spacing), idioms.with_rank(x, 4)
    keys, planes = as_planes(norm.normalised(x, vectors, epsilon)), as_planes(x)
    y, flat = g.node("MaxPool", [keys], {"kernel_shape": kernel_shape, **asdict(slide)}, 2).outputs
    lowest = float(ml_dtypes.finfo((x.dtype or dtypes.FLOAT).numpy()).min)
    found, width = y > lowest, g.Max(size_of(planes, 3), 1)
    place = idioms.masked(g.Mod(flat, width * g.Max(size_of(planes, 2), 1)), found)

    def tap(axis: int, position: Value) -> Value:
        starts = idioms.arange(size_of(y, 2 + axis)) * slide.strides[axis] - slide.pads[axis]
        return (position - (starts if axis else starts[:, None])) / slide.dilations[axis]

    argmax = tap(0, place / width) * kernel_shape[1] + tap(1, g.Mod(place, width))
    chosen = idioms.reshape_like(g.GatherElements(flatten_image(planes), flatten_image(place), axis=2), y)
    results = [(norm.where_positive(y, y) if relu else y, lowest), (argmax, NO_TAP), (chosen, 0)]
    return [g.Where(found, result, otherwise).transpose(*TO_LAST) for result, otherwise in results]


def _decompose_grad(
    dy: Value,
    argmax: Value,
    sizes: Value,
    x: Any,
    *vectors: Any,
    kernel_shape: list[int],
    epsilon: float,
    **spacing: Any,
) -> Any:
    g, planes = dy.builder, flatten_image(as_planes(dy))
    geometry = Spacing(**spacing).windows(sizes[1:3], kernel_shape)
    table, area = geometry.positions(), idioms.product(geometry.image)
    taps = flatten_image(idioms.with_rank(argmax, 4).astype(dtypes.INT64).transpose(*TO_FIRST))
    is_tap, count = taps < size_of(table, 0), size_of(table, 1)
    places = table.reshape(-1)[idioms.masked(taps, is_tap) * count + idioms.arange(count)]
    zeros = idioms.full(g.vector(shape_of(planes, 0, 2), area + 1), 0, planes)
    sums = g.ScatterElements(zeros, places, idioms.masked(planes, is_tap), axis=2, reduction="add")
    return _with_statistics(sums[:, :, :-1].transpose(0, 2, 1).reshape(sizes), x, vectors, epsilon)


MAX_POOL_2D = define(
    "MaxPool2d",
    INTERNAL_DOMAIN,
    inputs=(Port("X"), *norm.vector_ports(*norm.VECTORS)),
    outputs=(Port("Y"), Port("Argmax", optional=True, types=("uint8",)), Port("Chosen", optional=True)),
    attributes={**_ATTRIBUTES, "relu": 0},
    check=_shapes,
    shapes=_shapes,
    reference=_reference,
    decompose=_decompose,
    autocast="follows",
)

MAX_POOL_2D_GRAD = define(
    "MaxPool2dGrad",
    INTERNAL_DOMAIN,
    inputs=(
        Port("dY"),
        Port("Argmax", types=("uint8",)),
        Port("Shape", types=("int64",)),
        Port("X", optional=True),
        *norm.vector_ports(*_GRAD_VECTORS),
    ),
    outputs=(Port("dX"),),
    attributes=_ATTRIBUTES,
    check=_shapes_grad,
    shapes=_shapes_grad,
    reference=_reference_grad,
    decompose=_decompose_grad,
    autocast="follows",
)


@rule("MaxPool2d", INTERNAL_DOMAIN)
def _gradient(node: Node, dy: Any, d_argmax: None = None, d_chosen: Value | None = None) -> Gradients:
    (x, *vectors), attributes = MAX_POOL_2D.arguments(node)
    training, relu, name = norm.uses_own_statistics(node), attributes.pop("relu"), f"{node.name}_grad"
    if d_chosen is not None or (not training and any(node.wanted[3:5])):
        return NotImplemented
    y, argmax, chosen = node.outputs
    d_scale = d_bias = None
    if relu or any(vector is not None for vector in vectors):
        # Only what a window chose has a gradient, so the sums for each channel need only the pooled tensors.
        sources = (chosen, None) if training or any(node.wanted[1:2]) else (None, y if relu else None)
        options = {"epsilon": attributes["epsilon"], "relu": relu}
        dy, d_scale, d_bias, _ = norm.BATCH_NORM_GRAD(*norm.addends(dy), *sources, *vectors, name=name, **options)
    statistics = (x, vectors[0], *vectors[2:], d_scale, d_bias) if training else ()
    return [
        *MAX_POOL_2D_GRAD(dy, argmax, shape_of(node.input(0)), *statistics, name=name, **attributes),
        d_scale,
        d_bias,
        None,
        None,
    ]
