"""ONNX's operators, and ours, restated in PyTorch. Each takes the node's inputs, then its attributes by name."""

import math
from functools import partial, reduce

import numpy as np
import torch
from torch.nn import functional as F


def _reduction(function):
    def reduced(x, axes=None, keepdims=1):
        return function(x, tuple(range(x.ndim)) if axes is None else axes.tolist(), keepdim=bool(keepdims))

    return reduced


def _slice(x, starts, ends, axes, steps):
    for start, end, axis, step in zip(*(each.tolist() for each in (starts, ends, axes, steps)), strict=True):
        x = x.index_select(axis, torch.from_numpy(np.arange(x.shape[axis])[start:end:step].copy()))
    return x


def _padded(x, pads, value=0.0):
    """`pads` holds what goes before each of the last axes, then what goes after."""
    half = len(pads) // 2
    return F.pad(x, [amount for axis in reversed(range(half)) for amount in pads[axis::half]], value=value)


def _pad(x, pads, mode):
    if mode == "constant":
        return _padded(x, pads.tolist())
    for axis in range(x.ndim):
        x = x.index_select(axis, torch.from_numpy(np.pad(np.arange(x.shape[axis]), pads[axis :: x.ndim].numpy(), mode)))
    return x


def _gemm(a, b, c=0, alpha=1.0, beta=1.0, transA=0, transB=0):
    return alpha * ((a.T if transA else a) @ (b.T if transB else b)) + beta * c


def _conv(x, w, b=None, *, strides, dilations, pads, group):
    return getattr(F, f"conv{x.ndim - 2}d")(_padded(x, pads), w, b, strides, 0, dilations, group)


def _conv_transpose(x, w, b=None, *, strides, dilations, pads, group):
    whole = getattr(F, f"conv_transpose{x.ndim - 2}d")(x, w, b, strides, groups=group, dilation=dilations)
    return _padded(whole, [-amount for amount in pads])


def _max_pool(x, kernel_shape, strides, dilations, pads):
    return getattr(F, f"max_pool{x.ndim - 2}d")(_padded(x, pads, -math.inf), kernel_shape, strides, 0, dilations)


def _average_pool(x, kernel_shape, strides, pads, count_include_pad):
    def pooled(image):
        return getattr(F, f"avg_pool{x.ndim - 2}d")(_padded(image, pads), kernel_shape, strides)

    return pooled(x) if count_include_pad else pooled(x) / pooled(torch.ones_like(x))


def _resize(x, _, scales, mode, **spelling):
    linear = "linear" if x.ndim == 3 else "bilinear"
    return F.interpolate(x, scale_factor=scales.tolist()[2:], mode=mode if mode == "nearest" else linear)


def _per_channel(vector, x):
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _standardised(x, axes, epsilon, centred=True):
    x = x - x.mean(axes, keepdim=True) if centred else x
    return x / torch.sqrt((x * x).mean(axes, keepdim=True) + epsilon)


def _row_norm(x, scale, bias=0, *, axis, epsilon, centred):
    return _standardised(x, list(range(axis % x.ndim, x.ndim)), epsilon, centred) * scale + bias


def _group_norm(x, scale, bias, epsilon, num_groups=None):
    groups = _standardised(x.reshape(len(x), num_groups or x.shape[1], -1), 2, epsilon)
    return groups.reshape(x.shape) * _per_channel(scale, x) + _per_channel(bias, x)


def _batch_norm(x, scale, bias, mean, variance, epsilon, live):
    if live:
        y = _standardised(x, [0, *range(2, x.ndim)], epsilon)
    else:
        y = (x - _per_channel(mean, x)) / torch.sqrt(_per_channel(variance, x) + epsilon)
    return y * _per_channel(scale, x) + _per_channel(bias, x)


def _gather(x, indices, axis):
    axis %= x.ndim
    rows = x.index_select(axis, indices.reshape(-1) % x.shape[axis])
    return rows.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _sequences(x, offsets):
    return x.split(offsets.diff().tolist())


def _sequence_pool(x, offsets, mode):
    def pooled(rows):
        if mode in ("first", "last"):
            return rows[0 if mode == "first" else -1]
        return rows.max(0)[0] if mode == "max" else rows.sum(0) / len(rows) ** {"sum": 0, "sqrt": 0.5, "mean": 1}[mode]

    return torch.stack([pooled(rows) if len(rows) else x.new_zeros(x.shape[1:]) for rows in _sequences(x, offsets)])


OPERATORS = {
    **{name: getattr(torch, name.lower()) for name in "Abs Add Cos Div Erf Exp Log Mul Neg Reciprocal".split()},
    **{name: getattr(torch, name.lower()) for name in "Greater MatMul Relu Sigmoid Sin Sqrt Sub Tanh Where".split()},
    **{name: getattr(F, name.lower()) for name in "Celu Elu HardSwish Mish Selu Softsign".split()},
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": lambda x, to: x,
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "CumSum": lambda x, axis, reverse: (
        x.flip(axis := int(axis)).cumsum(axis).flip(axis) if reverse else x.cumsum(int(axis))
    ),
    "Einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "ElementwiseMul": lambda x, y, axis: x * y.reshape(*y.shape, *[1] * (x.ndim - y.ndim - axis)),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis: x.gather(axis, indices),
    "Gelu": F.gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "GroupNormalization": _group_norm,
    "HardSigmoid": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "Identity": lambda x: x,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": partial(_row_norm, centred=True),
    "LeakyRelu": lambda x, alpha: F.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis: x.log_softmax(axis),
    "Max": torch.maximum,
    "MaxPool": _max_pool,
    "Min": torch.minimum,
    "Pad": _pad,
    "Pow": lambda x, exponent: x ** float(exponent),
    "PRelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "ReduceL1": _reduction(lambda x, *axes, **keep: x.abs().sum(*axes, **keep)),
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "ReduceSumSquare": _reduction(lambda x, *axes, **keep: (x * x).sum(*axes, **keep)),
    "Reshape": lambda x, shape: x.reshape([size or x.shape[axis] for axis, size in enumerate(shape.tolist())]),
    "Resize": _resize,
    "RMSNormalization": partial(_row_norm, centred=False),
    "SequenceExpand": lambda x, offsets: x.repeat_interleave(offsets.diff(), 0),
    "SequencePool": _sequence_pool,
    "SequenceSoftmax": lambda x, offsets: torch.cat([rows.softmax(0) for rows in _sequences(x, offsets)]),
    "Shape": lambda x, start, end: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, axis: x.softmax(axis),
    "Softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
    "Split": lambda x, sizes, axis: x.split(sizes.tolist(), axis),
    "Squeeze": lambda x, axes: x.squeeze(axes.tolist()),
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Tile": lambda x, repeats: x.tile(repeats.tolist()),
    "Transpose": lambda x, perm: x.permute(perm),
    "Trilu": lambda x, upper: x.triu() if upper else x.tril(),
    "Unsqueeze": lambda x, axes: x.unsqueeze(int(axes)),
}

LOSSES = {
    "product": lambda y, target: (y * target).mean(),
    "mse": F.mse_loss,
    "smooth_l1": lambda y, target: F.smooth_l1_loss(y, target, reduction="sum") / len(y),
    "binary_cross_entropy": F.binary_cross_entropy_with_logits,
    "cross_entropy": lambda y, target: F.cross_entropy(y.reshape(-1, y.shape[-1]), target.reshape(-1)),
}
