"""Families of kernels that share their loops. Each makes its calls from the sizes of some axes.

Positional parameters are the axes, which also take degenerate sizes. Keyword-only ones change only where a table says.
"""

from dataclasses import dataclass, field

import numpy as np

from ort_ops.ops.seeded_dropout import draw_keys
from tests.kernels.harness import SPECS, offsets_of, reference
from tests.support import RANDOM

KEYS = draw_keys(1, 2)


@dataclass
class Call:
    op: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    # The size of the terms that the results are computed from, if those are rounded. None if the arithmetic is exact.
    terms: float | np.ndarray | None = None
    # Whether the terms may be rounded to the element type or TF32, as on tensor cores.
    coarse: bool = False


def whole(*shape):
    """Sums of these are exact in float32, and since none is 0, each term that is lost or repeated shows."""
    return np.float32([-2, -1, 1, 2])[RANDOM.integers(4, size=shape, dtype=np.uint8)]


def normal(*shape):
    """Rounded so that every type holds them, TF32 too."""
    return (RANDOM.standard_normal(shape, np.float32).clip(-3, 3) * 64).round() / 64


def elementwise(size=5):
    x, y, labels = whole(size), whole(size), RANDOM.integers(2, size=size)
    yield Call("AddUp", [x, y, x[::-1] if size % 2 else None])
    yield Call("Activation", [x], {"function": "gelu"}, terms=1)
    yield Call("ActivationGrad", [y, x])
    yield Call("ModifiedHuberLoss", [x / 2, labels])
    yield Call("ModifiedHuberLossGrad", [y, x / 2, labels.astype(np.float32)])
    yield Call("SeededDropout", [x, 7, 0.5], {"keys": KEYS})


def broadcasts(outer=1, pre=3, n=3, post=3):
    x, y = whole(outer, pre, n, post), whole(outer, 1, n, 1)
    yield Call("SumToShape", [x, y.shape])
    yield Call("ElementwiseMul", [x, y])
    yield Call("ElementwiseMulGrad", [whole(*x.shape), x, y])


def smooth_l1(rows=3, width=3):
    x, y, weights = whole(3, rows, width)
    yield Call("SmoothL1Loss", [x / 8, y / 8])  # small enough for a long sum in float16
    yield Call("SmoothL1LossGrad", [whole(rows, 1), x, y, weights, None])


def softmax(rows=3, width=5):
    x, d_y = normal(rows, width), whole(rows, width)
    yield Call("RowSoftmax", [x], terms=0)
    (y,) = reference("RowSoftmax", [x])
    yield Call("RowSoftmaxGrad", [d_y, y], terms=2 * y)
    if width:
        labels, options = RANDOM.integers(width, size=rows), [abs(whole(width)), abs(whole(rows)), np.array(0.25)]
        labels[:1], labels[2::5] = width - 1, -100
        yield Call("CrossEntropy", [x, labels, *options], terms=1)
        _, count, log_sums = reference("CrossEntropy", [x, labels, *options])
        yield Call("CrossEntropyGrad", [x, labels, count, count, log_sums, *options], terms=4)


def row_norm(rows=3, width=8):
    (x, other, d_y), (scale, bias), attributes = whole(3, rows, width), whole(2, width), {"epsilon": 0.125}
    yield Call("RowNorm", [x, scale, bias, other], attributes, terms=2)
    yield Call("RowNormGrad", [d_y, x, scale, other], attributes, terms=2 * rows**0.5)


def batch_norm(rows=5, channels=8):
    (x, other, d_y), (scale, bias, mean, deviation) = whole(3, rows, channels), whole(4, channels)
    vectors = [scale, bias + 0.25, mean, deviation**2]  # no output comes near Relu's kink
    yield Call("BatchStatistics", [x, *vectors[2:]], terms=2)
    yield Call("BatchNorm", [x, *vectors, other], {"relu": 1}, terms=8)
    yield Call("BatchNormGrad", [d_y, other, x, None, *vectors], {"relu": 1, "training": 1}, terms=100)


def max_pool(images=2, height=3, width=4, channels=8, *, taps=(3, 3), stride=2):
    if height and width:
        window = {"kernel_shape": taps, "strides": [stride] * 2, "pads": [size // 2 for size in taps] * 2}
        inputs = [whole(images, height, width, channels), *whole(2, channels)]
        yield Call("MaxPool2d", inputs, window)
        y, argmax, _ = reference("MaxPool2d", inputs, **window)
        yield Call("MaxPool2dGrad", [whole(*y.shape), argmax, inputs[0].shape], window)


def linear(rows=3, columns=5, depth=4, *, tf32=0):
    """Each call's product has these sizes."""
    left, right, addend = whole(rows, depth), whole(depth, columns), whole(rows, columns)
    yield Call("Linear", [left, right, whole(columns), addend], {"tf32": tf32})
    yield Call("Linear", [left, right.T], {"tf32": tf32, "transposed": 1, "padding": 3})
    yield Call("LinearGrad", [right, left.T, addend], {"tf32": tf32})


def linear_cross_entropy(rows=3, classes=5, depth=4):
    if classes:
        x, weight, labels = whole(rows, depth) / 2, whole(depth, classes) / 8, RANDOM.integers(classes, size=rows)
        labels[:1], labels[2::5] = classes - 1, -100
        if depth > 64:  # which keeps the logits exact in the half types
            x[:, 4:-4] = 0
        bias, coarse = whole(classes), {"terms": 1, "coarse": True}
        yield Call("LinearCrossEntropy", [x, weight, labels, bias], **coarse)
        yield Call("LinearCrossEntropy", [x, weight.T, labels], {"transposed": 1, "cap": 2.0}, **coarse)
        yield Call("LinearCrossEntropyGrad", [x, weight, labels, bias, whole(rows)], **coarse)
        yield Call("LinearCrossEntropyGrad", [x, weight.T, labels, None, whole(rows)], {"transposed": 1}, **coarse)


def dequantise(rows=3, blocks=2, block_bytes=8):
    levels, (scales, zeros) = (
        RANDOM.integers(256, size=(rows, blocks, block_bytes), dtype=np.uint8),
        whole(2, rows, blocks),
    )
    packed_zeros, size = RANDOM.integers(256, size=(rows, -(-blocks // 4)), dtype=np.uint8), blocks * block_bytes
    yield Call("Dequantise", [0.0, levels, scales], {"width": 2 * size})
    yield Call("Dequantise", [0.0, levels, scales, zeros], {"bits": 8, "width": max(size - 1, 0)})
    yield Call("Dequantise", [0.0, levels, scales, None, packed_zeros], {"bits": 2, "width": 4 * size})


def convolution(images=2, height=2, width=3, channels=3, filters=2, *, taps=3, stride=1, groups=1, **attributes):
    """`channels` and `filters` are those of a group."""
    if height and width:
        attributes = {"strides": [stride] * 2, "pads": [taps // 2] * 4, "group": groups, **attributes}
        x, w = whole(images, height, width, groups * channels), whole(groups * filters, channels, taps, taps)
        x = x.transpose(0, 3, 1, 2) if attributes.get("channels_first") else x
        yield Call("Conv2d", [x, w], attributes, terms=1, coarse=True)
        shape = SPECS["Conv2d"].check(x, w, **{**SPECS["Conv2d"].attributes, **attributes})
        yield Call("Conv2dGrad", [whole(*shape), x, w], attributes, terms=1, coarse=True)
        if x.size < 1 << 12:  # its loops are those of dX
            yield Call("Conv2dTransposed", [whole(*shape), w, np.array(x.shape)], attributes, terms=1, coarse=True)


def stacks(count=2, rows=3, depth=3, columns=2):
    yield Call("BatchProduct", [whole(count, rows, depth), whole(count, columns, depth)], {"transposed_b": 1})


def recurrence(batch=3, *, hidden=4):
    for gru, gates in enumerate((4, 3)):
        weights, (state, memory) = whole(2, gates * hidden, hidden) / 4 / hidden, whole(2, 2, batch, hidden) / 2
        inputs, settings = [whole(2, batch, 2 * gates * hidden), weights, state, memory, whole(2, hidden)], {"gru": gru}
        yield Call("Recurrence", inputs, settings, terms=1, coarse=True)
        y, *_, memories, saved = reference("Recurrence", inputs, **settings)
        yield Call(
            "RecurrenceGrad", [whole(*y.shape), weights, state, memory, memories, saved], settings, terms=1, coarse=True
        )


def attention(batch=1, queries=3, keys=3, size=8, *, kv_heads=1, tf32=0):
    """With dropout, with spans alone, and with a mask whose first row alone has a bias."""
    q, d_out = normal(2, batch, queries, 2 * kv_heads * size)
    k, v = normal(2, batch, keys, kv_heads * size)
    q /= 2 ** (size.bit_length() // 2)  # scores stay near 1
    key, end = np.arange(keys), np.arange(1, queries + 1)[:, None] * keys // max(queries, 1)
    bias = np.where((key >= end // 3) & (key <= end), 0, -np.inf)[None, None]
    bias[:, :, :1] += whole(keys)
    yield Call("AttentionSpans", [bias])
    spans = np.tile(np.concatenate([end // 2, end, end % 2], 1), (batch, 1, 1, 1))
    shared = {"heads": 2 * kv_heads, "kv_heads": kv_heads, "scale": 0.5, "tf32": tf32}
    tolerance = {"terms": max(queries / max(keys, 1), 1) ** 0.5, "coarse": True}
    for inputs, attributes in [
        ([q, k, v, None, None, None, np.array(7)], {**shared, "dropout": 0.5, "keys": KEYS}),
        ([q, k, v, None, None, spans], {**shared, "guarded": 1}),
        ([q, k, v, bias, None, *reference("AttentionSpans", [bias])], shared),
    ]:
        yield Call("FusedAttention", inputs, attributes, terms=1, coarse=True)
        saved = reference("FusedAttention", inputs, **attributes)
        yield Call("FusedAttentionGrad", [d_out, *saved, *inputs], attributes, **tolerance)
    if queries * keys < 1 << 12:
        yield Call("BiasedAttentionGrad", [d_out, *saved, *inputs[:4]], shared, **tolerance)


def sequences(count, length, outlier):
    """Offsets of equal sequences. An outlier, if any, comes amid them, after an empty one."""
    lengths = np.full(count, length)
    return offsets_of(lengths if outlier is None else np.insert(lengths, count // 2, [0, outlier]))


def sequence_sums(count=3, length=3, width=3, *, outlier=None):
    offsets = sequences(count, length, outlier)
    x, pooled = whole(offsets[-1], width), whole(len(offsets) - 1, width)
    yield Call("SequenceExpand", [pooled, offsets])
    yield Call("SequenceExpandGrad", [x, offsets])
    yield Call("SequencePool", [x, offsets])


def sequence_summaries(count=3, length=3, width=3, *, outlier=None):
    offsets = sequences(count, length, outlier)
    scores, x, pooled = normal(offsets[-1], width), whole(offsets[-1], width), whole(len(offsets) - 1, width)
    for mode in ("mean", "last"):
        yield Call("SequencePool", [x, offsets], {"mode": mode, "pad_value": 0.5})
        yield Call("SequencePoolGrad", [pooled, offsets, len(x)], {"mode": mode})
    yield Call("SequencePool", [scores, offsets], {"mode": "max"})
    yield Call("SequenceMaxGrad", [pooled, scores, offsets])
    yield Call("SequenceSoftmax", [scores, offsets], terms=0)
    (shares,) = reference("SequenceSoftmax", [scores, offsets])
    yield Call("SequenceSoftmaxGrad", [x, shares, offsets], terms=2 * shares)


def sequence_repeat(count=3, length=3, width=3, copies=2):
    offsets = sequences(count, length, None)
    for repeats in (np.array(copies), np.where(np.arange(count) % 3 == 1, 0, copies)):
        yield Call("SequenceRepeat", [whole(offsets[-1], width), offsets, repeats])
        d_out = whole(np.broadcast_to(repeats, count).sum() * length, width)
        yield Call("SequenceRepeatGrad", [d_out, offsets, repeats, offsets[-1]])


def index_add(count=5, rows=3, width=5):
    """The last rows take turns, and are named from either end."""
    if rows or not count:
        indices = RANDOM.permutation(-1 - np.arange(count) % max(rows, 1)) + rows * RANDOM.integers(2, size=count)
        updates = whole(count, width)
        yield Call("IndexAdd", [updates, indices, rows])
        yield Call("SortIndices", [np.zeros(()), indices, rows])
        bounds = np.searchsorted(np.sort(indices % max(rows, 1)), np.arange(rows + 1))
        yield Call("GatherSum", [whole(7, width), RANDOM.integers(-7, 7, count), bounds])
        yield Call("LinearGrad", [whole(1, width), whole(1, rows), updates, indices])


def ctc(rows=2, frames=7, classes=4, *, labels=3):
    """The reference walks in Python, and would take minutes on huge sizes."""
    if classes and max(rows, frames, labels) < 2000:
        x, given = whole(rows, frames, classes), RANDOM.integers(classes, size=(rows, labels))
        given[:, -1:][::2] = -100
        scored = [x, np.where(np.cumsum(given == 0, 1) > 0, -100, given) if labels < 9 else np.maximum(given, 1)]
        yield Call("Ctc", scored, terms=1 + frames * 4)
        yield Call("CtcGrad", [*scored, whole(rows), *reference("Ctc", scored)[1:]], terms=4)


def first_fault(count=3):
    for first in (count // 2, count - 1, count):
        bad = np.zeros(count, np.bool_)
        bad[first:] = True
        yield Call("FirstFault", [whole(4), bad, whole(count), np.arange(count // 2 + 1) % 9])


def tensor_lists(rows=2, width=4, *, tensors=2):
    """Neighbouring tensors differ in size, and every third one's update is called off."""
    shapes, like = [(rows * (1 + index % 2), width) for index in range(tensors)], np.zeros(())
    yield Call("SumOfSquares", [whole(*shape) for shape in shapes])
    yield Call("Narrow", [each for shape in shapes for each in (like, whole(*shape))])
    yield Call("JoinThree", [each for shape in shapes for each in (like, *whole(3, *shape))])
    yield Call("SplitThree", [whole(height, 3 * width) for height, _ in shapes])
    for op, states, scalars in [("SgdUpdate", 1, 4), ("MomentumUpdate", 2, 7), ("AdamUpdate", 3, 8)]:
        settings = [[index % 3 < 2, *np.linspace(0.2, 0.8, scalars - 1)] for index in range(tensors)]
        groups = [
            (*abs(whole(states, *shape)), whole(*shape), own) for shape, own in zip(shapes, settings, strict=True)
        ]
        yield Call(op, [each for group in groups for each in group], terms=4)


FAMILIES = [
    elementwise, broadcasts, smooth_l1, softmax, row_norm, batch_norm, max_pool, linear, convolution, attention,
    linear_cross_entropy, dequantise,
    stacks, recurrence, sequence_sums, sequence_summaries, sequence_repeat, index_add, first_fault, tensor_lists,
    ctc,
]  # fmt: skip
