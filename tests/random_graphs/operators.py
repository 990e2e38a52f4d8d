"""Moves that add about one operator. Each takes a draft and a tensor, and gives the next tensor."""

import math

import numpy as np

from tests.random_graphs.draft import MOST_ELEMENTS, OURS, need

# Around the widths of vectors, warps and tiles.
SIZES = [
    1,
    1,
    2,
    2,
    3,
    3,
    4,
    4,
    5,
    6,
    7,
    8,
    8,
    9,
    12,
    15,
    16,
    16,
    17,
    24,
    31,
    32,
    33,
    48,
    63,
    64,
    65,
    96,
    127,
    128,
    129,
]
MOVES = []


def move(frequency):
    def add(function):
        MOVES.extend([function] * frequency)
        return function

    return add


def any_axis(d, x):
    need(x.rank)
    return d.between(-x.rank, x.rank - 1)


def broadcasts(*shapes):
    pairs = zip(*(shape[::-1] for shape in shapes), strict=False)
    return all(a == b or 1 in (a, b) for a, b in pairs) and math.prod(np.broadcast_shapes(*shapes)) <= MOST_ELEMENTS


def smaller(d, shape):
    """A shape that broadcasts to this one."""
    return [size if d.chance(0.6) else 1 for size in shape][d.pick([0, d.between(0, len(shape))]) :]


def partner(d, x):
    """An earlier result or a new tensor that broadcasts with x, and may be the larger one along some axes."""
    if d.chance(0.5) and (fitting := [each for each in d.earlier if broadcasts(each.shape, x.shape)]):
        return d.pick(fitting)
    shape = smaller(d, [d.between(2, 4) if size == 1 and d.chance(0.3) else size for size in x.shape])
    return d.normal(
        [2, *shape] if len(shape) == x.rank and d.chance(0.1) else shape, d.pick(["weight"] * 3 + ["input", "constant"])
    )


def positive(d, x):
    return d.Add(d.pick([d.Sigmoid, d.Abs, lambda x: d.Mul(x, x)])(x), 0.5)


@move(8)
def unary(d, x):
    plain = "Abs Celu Cos Elu Erf Gelu HardSigmoid HardSwish Identity Mish Neg Relu Relu Relu Selu Sigmoid Sin Softplus Softsign Tanh"
    return d.pick(
        [
            *(getattr(d, name) for name in plain.split()),
            lambda x: d.Clip(x, -0.5, d.pick([1.0, None])),
            lambda x: d.Exp(d.Tanh(x)),
            lambda x: d.Gelu(x, approximate="tanh"),
            lambda x: d.LeakyRelu(x, alpha=0.1),
            lambda x: d.Pow(x, d.pick([2.0, 3.0])),
            lambda x: d.Pow(positive(d, x), d.pick([-1.0, 0.5, 1.5])),
            lambda x: d.pick([d.Log, d.Sqrt, d.Reciprocal])(positive(d, x)),
        ]
    )(x)


@move(10)
def binary(d, x):
    a, b = d.pick([(x, y := partner(d, x)), (y, x)])
    return d.pick(
        [
            *[d.Add, d.Mul] * 3,
            d.Sub,
            d.Max,
            d.Min,
            lambda a, b: d.Div(a, positive(d, b)),
            lambda a, b: d.Sum(a, b, x),
            lambda a, b: d.Where(d.leaf(d.random.random(smaller(d, x.shape)) < 0.5, "input"), a, b),
            lambda a, b: d.PRelu(x, d.normal(smaller(d, x.shape))),
        ]
    )(a, b)


@move(3)
def reduction(d, x):
    need(x.rank > 1)
    axes = d.random.permutation(x.rank)[: d.between(1, x.rank - 1)] - x.rank * d.between(0, 1)
    kind = d.pick(["Sum", "Sum", "Mean", "Mean", "Max", "Min", "L1", "LogSumExp", "SumSquare"])
    return d.node(f"Reduce{kind}", x, axes, keepdims=d.between(0, 1))[0]


@move(2)
def along_an_axis(d, x):
    axis = d.pick([-1, any_axis(d, x)])
    if d.chance(0.2):
        need(x.shape[axis] < 200)  # a long float32 running sum drifts
        return d.CumSum(x, axis, reverse=d.between(0, 1))
    return d.pick([d.Softmax, d.LogSoftmax])(x, axis=axis)


@move(3)
def transpose(d, x):
    need(x.rank > 1)
    last, first = [0, *range(2, x.rank), 1], [0, x.rank - 1, *range(1, x.rank - 1)]
    return d.Transpose(x, perm=d.pick([last, first, d.random.permutation(x.rank).tolist()]))


@move(3)
def reshape(d, x):
    axis = any_axis(d, x) % x.rank
    size, rest = x.shape[axis], x.shape[axis + 1 :]
    factor = d.pick([each for each in range(1, 9) if size % each == 0])
    return d.pick(
        [
            lambda: d.reshape(x, axis, factor, size // factor, *rest),
            lambda: d.reshape(x, axis, size * math.prod(rest[:1]), *rest[1:]),
            lambda: d.Flatten(x, axis=axis),
            lambda: d.Squeeze(x, [axis]) if size == 1 and x.rank > 1 else d.Unsqueeze(x, [axis]),
        ]
    )()


@move(2)
def cut(d, x):
    axis = any_axis(d, x)
    size = x.shape[axis]
    need(size > 1)
    if d.chance(0.5):
        start, end = d.between(-size, size - 1), d.pick([d.between(-size, size), 2**62, -(2**62)])
        return d.Slice(x, [start], [end], [axis], [d.pick([1, 1, 2, 3, -1, -2])])
    first = d.pick([size // 2, d.between(1, size - 1)])
    parts = d.node("Split", x, [first, size - first], axis=axis)
    d.earlier += parts
    return d.Mul(parts[0], d.Sigmoid(parts[1])) if 2 * first == size else d.pick(parts)


@move(3)
def grow(d, x):
    axis = any_axis(d, x) % x.rank
    others = [*x.shape[:axis], *x.shape[axis + 1 :]]
    alike = [
        each for each in d.earlier if each.rank == x.rank and [*each.shape[:axis], *each.shape[axis + 1 :]] == others
    ]
    pads = [d.between(0, min(2, size - 1)) * d.chance(0.4) for size in x.shape * 2]
    return d.pick(
        [
            lambda: d.Concat(x, *(d.pick([x, *alike]) for _ in range(d.between(1, 2))), axis=axis),
            lambda: d.Concat(d.normal((*x.shape[:axis], 1, *x.shape[axis + 1 :])), x, axis=axis - x.rank),
            lambda: d.Pad(x, pads, mode=d.pick(["constant", "constant", "reflect", "edge"])),
            lambda: d.Expand(x, [d.pick([1, 3]) if size == 1 else d.pick([1, size]) for size in (1, *x.shape)]),
            lambda: d.Tile(x, [d.between(2, 3) if each == axis else 1 for each in range(x.rank)]),
        ]
    )()


@move(2)
def index(d, x):
    axis = any_axis(d, x)
    size, role = x.shape[axis], d.pick(["input", "constant"])
    if x.rank > 1 and d.chance(0.15):
        return d.Trilu(x, upper=d.between(0, 1))
    if d.chance(0.3):
        return d.GatherElements(x, d.leaf(d.random.integers(0, size, x.shape), role), axis=axis)
    shape = d.pick([()] * (x.rank > 1) + [(d.pick(SIZES[:16]),), (2, 3), (size,)])
    return d.Gather(x, d.leaf(d.random.integers(-size, size, shape), role), axis=axis)


def matrix(d, *shape):
    """A weight that keeps the size of what it multiplies: now and then, one that is in use already."""
    used = [leaf for leaf in d.leaves if leaf.role == "weight" and leaf.shape == shape]
    return d.pick(used) if used and d.chance(0.3) else d.normal(shape, scale=shape[-2:][0] ** -0.5)


@move(4)
def product(d, x):
    need(x.rank)
    depth, width = x.shape[-1], d.pick(SIZES)
    need(x.value.numel() // depth * width <= MOST_ELEMENTS)
    kind = d.pick(
        ["Gemm"] * 3 * (x.rank == 2) + ["left", "batched", "vector", "own", "Einsum"] * (x.rank > 1) + ["plain"]
    )
    if kind == "Gemm":
        turn_a, turn_b = int(d.chance(0.2)), d.between(0, 1)
        weight = matrix(d, *(x.shape[1 - turn_a], width)[:: 1 - 2 * turn_b])
        bias = [d.normal(d.pick([[width], smaller(d, (x.shape[turn_a], width))]))] * d.chance(0.7)
        factors = {name: d.pick([1.0, 1.0, 0.5]) for name in ("alpha", "beta")}
        return d.Gemm(x, weight, *bias, transA=turn_a, transB=turn_b, **factors)
    if kind == "left":
        need(x.value.numel() // x.shape[-2] * width <= MOST_ELEMENTS)
        return d.MatMul(matrix(d, width, x.shape[-2]), x)
    if kind == "own":
        need(x.value.numel() // depth * x.shape[-2] <= MOST_ELEMENTS)
        return d.MatMul(x, d.Transpose(d.Tanh(x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    if kind == "Einsum":
        return d.Einsum(x, matrix(d, depth, width), equation=d.pick(["...ab,bc->...ca", "...ab,bc->...c"]))
    shapes = {"batched": (*smaller(d, x.shape[:-2]), depth, width), "vector": (depth,), "plain": (depth, width)}
    return d.MatMul(x, matrix(d, *shapes[kind]))


def window(d, x, most_taps=3):
    """Kernel sizes, and attributes with which at least one window fits and none lies in the padding alone."""
    need(3 <= x.rank <= 5)
    taps = [d.between(1, most_taps)] * (x.rank - 2) if d.chance(0.6) else [d.between(1, most_taps) for _ in x.shape[2:]]
    pads = [each // 2 for each in taps * 2] if d.chance(0.6) else [d.between(0, each - 1) for each in taps * 2]
    strides = [1] * len(taps) if d.chance(0.5) else [d.between(1, 3) for _ in taps]
    dilations = [2 if size > 2 * each and d.chance(0.15) else 1 for size, each in zip(x.shape[2:], taps, strict=True)]
    need(all(size + sum(pads[axis :: len(taps)]) >= taps[axis] for axis, size in enumerate(x.shape[2:])))
    return taps, {"strides": strides, "dilations": dilations, "pads": pads}


@move(6)
def convolution(d, x):
    taps, spacing = window(d, x, d.pick([1, 3, 3, 3, 7 if x.rank < 5 else 2]))
    channels = x.shape[1]
    group = d.pick([1, 1, 1, channels, d.pick([each for each in range(1, 9) if channels % each == 0])])
    filters = d.pick([channels, group * d.pick(SIZES[: 26 if group == 1 else 8])])
    need(x.value.numel() // channels * filters <= MOST_ELEMENTS)
    bias, scale = [d.normal([filters])] * d.chance(0.5), (channels // group * math.prod(taps)) ** -0.5
    if d.chance(0.15):
        need(min(x.shape[2:]) >= max(taps))
        weight = d.normal([channels, filters // group, *taps], scale=scale)
        return d.ConvTranspose(x, weight, *bias, group=group, **spacing)
    return d.Conv(x, d.normal([filters, channels // group, *taps], scale=scale), *bias, group=group, **spacing)


@move(3)
def pooling(d, x):
    taps, spacing = window(d, x)
    kind = d.pick(["max", "max", "average", "global", "resize"])
    if kind == "max":
        return d.MaxPool(x, kernel_shape=taps, **spacing)
    if kind == "average":
        del spacing["dilations"]
        return d.AveragePool(x, kernel_shape=taps, count_include_pad=d.between(0, 1), **spacing)
    if kind == "global":
        return d.pick([d.GlobalAveragePool, d.GlobalMaxPool])(x)
    need(x.rank < 5)
    scales = d.leaf([1.0, 1.0, *(d.pick([1.0, 2.0, 4.0]) for _ in taps)], dtype=np.float32)
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return d.Resize(x, None, scales, **d.pick([nearest, {"mode": "linear"}]))


def scale_and_bias(d, *shape):
    return d.normal(shape, scale=0.3, mean=1), d.normal(shape)


def batch_norm(d, x):
    need(x.rank > 1 and x.value.numel() > x.shape[1])
    statistics = d.normal(x.shape[1:2], "constant"), d.leaf(d.random.uniform(0.5, 2, x.shape[1]))
    return d.BatchNormalization(x, *scale_and_bias(d, x.shape[1]), *statistics, epsilon=1e-3)


@move(4)
def normalisation(d, x):
    kind, axis = d.pick(["batch", "layer", "layer", "rms", "instance", "group"]), d.pick([-1, -1, any_axis(d, x)])
    if kind == "batch":
        return batch_norm(d, x)
    if kind in ("layer", "rms"):
        vectors = scale_and_bias(d, *x.shape[axis:])[: 1 if kind == "rms" else d.between(1, 2)]
        return (d.RMSNormalization if kind == "rms" else d.LayerNormalization)(x, *vectors, axis=axis, epsilon=1e-3)
    need(x.rank > 2)
    if kind == "instance":
        return d.InstanceNormalization(x, *scale_and_bias(d, x.shape[1]), epsilon=1e-3)
    groups = d.pick([each for each in range(1, 9) if x.shape[1] % each == 0])
    return d.GroupNormalization(x, *scale_and_bias(d, x.shape[1]), epsilon=1e-3, num_groups=groups)


@move(2)
def ours(d, x):
    need(x.rank)
    op_type, rows = d.pick(sorted(OURS)), x.shape[0]
    if op_type == "ElementwiseMul":
        axis = d.between(0, x.rank - 1)
        return d.ElementwiseMul(x, d.normal(x.shape[axis : d.between(axis + 1, x.rank)]), axis=axis)
    if op_type == "SequenceExpand":
        return d.SequenceExpand(x, np.cumsum([0, *d.random.integers(0, 3, rows)]))
    offsets = np.sort([0, *d.random.integers(0, rows + 1, d.pick(SIZES) - 1), rows])
    if op_type == "SequenceSoftmax":
        return d.SequenceSoftmax(x, offsets)
    return d.SequencePool(x, offsets, mode=d.pick(["sum", "mean", "sqrt", "max", "first", "last"]))
