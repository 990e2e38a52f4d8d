"""Normalisations. Statistics are recomputed, in at least float32."""

from typing import Any

from ort_ops.autodiff.engine import through_expansion
from ort_ops.ir import Gradients, Node, Value, dtypes, expansion, handled, idioms, rule
from ort_ops.ir.idioms import reshape_like, shape_of, size_of, widen
from ort_ops.ir.windows import flatten_image
from ort_ops.ops.sum_to_shape import unbroadcast
from ort_ops.rules.convolution import sum_per_channel


class Standardised:
    """(x - mean) / sqrt(variance + epsilon) over some axes, and the way back."""

    def __init__(self, x: Value, axes: list[int], epsilon: float, centred: bool = True) -> None:
        self._axes, self._centred = axes, centred
        self.mean = self._mean(x)
        deviation = x - self.mean if centred else x
        self.variance = self._mean(deviation * deviation)
        self.inverse_std = 1 / x.builder.Sqrt(self.variance + epsilon)
        self.value = deviation * self.inverse_std
        self.count = idioms.scalar(idioms.product(shape_of(x)[axes])).astype(x)

    def _mean(self, x: Value) -> Value:
        return x.mean(self._axes, keepdims=True)

    def gradient(self, d_value: Value) -> Value:
        projected = d_value - self.value * self._mean(d_value * self.value)
        return (projected - self._mean(d_value) if self._centred else projected) * self.inverse_std


def _or_zeros(gradient: Value | None, output: Value) -> Value:
    return idioms.zeros_like(output) if gradient is None else gradient


def _layer(node: Node, centred: bool, dy: Value | None, d_mean: Value | None, d_inverse_std: Value | None) -> Gradients:
    g, x, scale, axis = node.builder, node.input(0), node.input(1), node.attribute("axis", -1)
    dy = widen(_or_zeros(dy, node.output).astype(x))

    def rows(tensor: Value) -> Value:
        return tensor if axis == -1 else g.Flatten(tensor, axis=axis)

    s = Standardised(rows(widen(x)), [-1], node.attribute("epsilon", 1e-5), centred)
    d_x = s.gradient(rows(dy * scale.astype(dy)))
    if d_mean is not None:
        d_x += rows(d_mean.astype(dy)) / s.count
    if d_inverse_std is not None:
        d_x -= s.value * (rows(d_inverse_std.astype(dy)) * s.inverse_std * s.inverse_std / s.count)
    return [
        reshape_like(d_x, x).astype(x),
        lambda: unbroadcast(dy * reshape_like(s.value, x), scale).astype(scale),
        lambda: unbroadcast(dy, node.input(2)).astype(node.input(2)),
    ]


@rule("LayerNormalization")
def layer_normalization(node: Node, dy: Any, d_mean: Any = None, d_inverse_std: Any = None) -> Gradients:
    return _layer(node, True, dy, d_mean, d_inverse_std)


handled.declare("SimplifiedLayerNormalization", "", "X scale", "Y inv_std_var", "axis epsilon stash_type")


@rule("RMSNormalization")
@rule("SimplifiedLayerNormalization")
def rms_normalization(node: Node, dy: Any, d_inverse_std: Any = None, *_: Any) -> Gradients:
    handled.refuse_unhandled(node)
    return _layer(node, False, dy, None, d_inverse_std)


@expansion("SimplifiedLayerNormalization")
def _shape_of_simplified(node: Node) -> list[Value]:
    """ONNX Runtime puts this operator in the default domain, where ONNX knows nothing of it."""
    x, axis = node.input(0), node.attribute("axis", -1)
    kept = x.shape and (*x.shape[:axis], *[1] * len(x.shape[axis:]))
    return [x.like(), Value(node.builder, dtypes.DataType(node.attribute("stash_type", 1)), kept)]


@rule("InstanceNormalization")
@rule("GroupNormalization")
def group_normalization(node: Node, dy: Value) -> Gradients:
    g, x, scale = node.builder, node.input(0), node.input(1)
    groups = g.vector(node.attribute("num_groups") or size_of(x, 1))

    def split(tensor: Value, parts: Value) -> Value:
        return tensor.reshape(size_of(x, 0), parts, idioms.product(shape_of(x, 1)) / parts)

    s = Standardised(split(widen(x), groups), [2], node.attribute("epsilon"))
    # Before opset 21, GroupNormalization had one scale per group rather than per channel.
    d_scaled = split(widen(dy), shape_of(scale))
    return [
        reshape_like(s.gradient(split(d_scaled * widen(scale)[:, None], groups)), x).astype(x),
        lambda: sum_per_channel(d_scaled * split(s.value, shape_of(scale))).astype(scale),
        lambda: sum_per_channel(d_scaled).astype(scale),
    ]


def _planes(x: Value) -> Value:
    return flatten_image(widen(x[:, None] if x.rank == 1 else x))


def without_training_batch_norm(node: Node) -> list[Value]:
    """The node's outputs; in other operators, if it is a BatchNormalization in training mode.

    ONNX Runtime has no CUDA kernel for that, and on the CPU its output can depend on the momentum.
    """
    if node.domain or node.op_type != "BatchNormalization" or not node.attribute("training_mode"):
        return node.outputs
    x, momentum = node.input(0), node.attribute("momentum")
    s = Standardised(_planes(x), [0, 2], node.attribute("epsilon"))
    scale, bias, mean, variance = (node.input(index).astype(s.value) for index in range(1, 5))
    return [
        reshape_like(s.value * scale[:, None] + bias[:, None], x).astype(x),
        (mean * momentum + s.mean[0, :, 0] * (1 - momentum)).astype(node.input(3)),
        (variance * momentum + s.variance[0, :, 0] * (1 - momentum)).astype(node.input(4)),
    ]


@rule("BatchNormalization")
def batch_normalization(node: Node, *gradients: Any) -> Gradients:
    if node.attribute("training_mode"):
        return through_expansion(without_training_batch_norm, node, *gradients)
    x, dy = _planes(node.input(0)), _planes(gradients[0])
    scale, _, mean, variance = (node.input(index).astype(x) for index in range(1, 5))
    inverse_std = 1 / node.builder.Sqrt(variance + node.attribute("epsilon"))
    gain = scale * inverse_std
    d_scale, d_bias = sum_per_channel(dy * (x - mean[:, None])) * inverse_std, sum_per_channel(dy)
    d_x = reshape_like(dy * gain[:, None], node.input(0))
    found = [d_x, d_scale, d_bias, -d_bias * gain, d_scale * gain * inverse_std * -0.5]
    return [each.astype(node.input(index)) for index, each in enumerate(found)]


@expansion("LpNormalization")
def lp_normalization(node: Node) -> list[Value]:
    g, x = node.builder, widen(node.input(0))
    norm = g.op(f"ReduceL{node.attribute('p')}", x, [node.attribute("axis")])
    return [idioms.masked(x / g.Where(norm.equal(0), 1, norm), ~norm.equal(0)).astype(node.input(0))]


@expansion("LRN")
def local_response_normalization(node: Node) -> list[Value]:
    x, size = widen(node.input(0)), node.attribute("size")
    squares = idioms.pad(x * x, [(size - 1) // 2], [size // 2], [1])
    shifted = [squares[:, start : size_of(x, 1) + start] for start in range(size)]
    divisor = sum(shifted[1:], shifted[0]) * (node.attribute("alpha") / size) + node.attribute("bias")
    return [(x * divisor ** -node.attribute("beta")).astype(node.input(0))]


@expansion("MeanVarianceNormalization")
def mean_variance_normalization(node: Node) -> list[Value]:
    """ONNX's own body subtracts squared means, which loses the gradient to rounding."""
    g, x = node.builder, widen(node.input(0))
    axes = list(node.attribute("axes") or range(idioms.static_rank(x)))
    deviation = x - x.mean(axes, keepdims=True)
    std = g.ReduceL2(deviation, axes) / g.Sqrt(idioms.scalar(idioms.product(shape_of(x)[axes])).astype(x))
    return [(deviation / (std + node.attribute("epsilon", 1e-9))).astype(node.input(0))]
