"""LinearCrossEntropy: each row's loss under the logits of a linear layer, which the kernels never hold whole."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Shape, Value, define, dims, idioms, rule
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape
from ort_ops.ops.linear import LINEAR

_WIDE = ("wide",)
# A row with a negative label is ignored, and one with too large a label gives NaN.
_INPUTS = (Port("X"), Port("Weight"), Port("Labels", types=("int64",)), Port("Bias", True))
_ATTRIBUTES = {"transposed": 0, "cap": 0.0, "tf32": 0}  # with a cap, a logit z counts as cap tanh(z / cap)


def _rows(x: Any) -> Shape:
    return tuple(x.shape or dims.unknown(1))[:1]


def _check(x: Any, weight: Any, labels: Any, bias: Any, transposed: int, cap: float, tf32: int) -> None:
    if not cap >= 0:
        raise InputError(f"cap is {cap:g}, but must be 0 or more.")
    check_rank("X", x, 2)
    LINEAR.check(x, weight, bias, None, transposed, 0, 0, tf32)
    if weight.shape is not None and weight.shape[not transposed] == 0:
        raise InputError("There must be at least one class.")
    check_same_shape("Labels", labels, "a column", _rows(x))


def _check_grad(x: Any, weight: Any, labels: Any, bias: Any, d_losses: Any, **attributes: Any) -> None:
    _check(x, weight, labels, bias, **attributes)
    check_same_shape("dLosses", d_losses, "a column", _rows(x))


def _array_scores(logits: np.ndarray, labels: np.ndarray, cap: float) -> tuple[np.ndarray, np.ndarray]:
    labels, classes = labels[:, None], logits.shape[1]
    logits = np.where(labels < 0, 0, cap * np.tanh(logits / cap) if cap else logits)
    shifted, is_label = logits - logits.max(1, keepdims=True), labels == np.arange(classes)
    surprise = np.log(np.exp(shifted).sum(1, keepdims=True)) - shifted
    weights = np.where(labels < classes, labels >= 0, np.nan)
    slopes = (np.exp(-surprise) - is_label) * weights * (1 - (logits / cap) ** 2 if cap else 1)
    return (np.where(is_label, surprise, 0) * weights).sum(1), slopes


def value_scores(logits: Value, labels: Value, cap: float = 0.0) -> tuple[Value, Value]:
    """Each row's loss, and its gradient by the logits, in standard operators."""
    g, labels, classes = logits.builder, labels[:, None], idioms.size_of(logits, 1)
    logits = idioms.masked(g.Tanh(logits / cap) * cap if cap else logits, labels >= 0)
    shifted, is_label = logits - logits.max(1, keepdims=True), labels.equal(idioms.arange(classes))
    surprise = g.Log(g.Exp(shifted).sum(1, keepdims=True)) - shifted
    weights = g.Where(labels < classes, (labels >= 0).astype(logits), np.nan)
    slopes = (g.Exp(-surprise) - is_label.astype(logits)) * weights
    slopes = slopes * (1 - logits * logits / cap**2) if cap else slopes
    return (idioms.masked(surprise, is_label) * weights).sum(1), slopes


class _Formulas:
    """On arrays, or on values."""

    def __init__(self, x: Any, weight: Any, labels: Any, bias: Any, transposed: int, cap: float, tf32: int) -> None:
        scores: Any = _array_scores
        if isinstance(x, Value):
            x, weight, bias, scores = idioms.widen(x), idioms.widen(weight), idioms.widen(bias), value_scores
        self.x, self.weight, self.transposed = x, weight.transpose(1, 0) if transposed else weight, transposed
        self.losses, self.slopes = scores(x @ self.weight if bias is None else x @ self.weight + bias, labels, cap)

    def forward(self) -> list[Any]:
        return [self.losses, self.slopes @ self.weight.transpose(1, 0)]

    def backward(self, d_losses: Any) -> list[Any]:
        d_logits = self.slopes * d_losses[:, None]
        d_weight = d_logits.transpose(1, 0) @ self.x if self.transposed else self.x.transpose(1, 0) @ d_logits
        return [d_weight, d_logits.sum(0)]


def _forward(*inputs: Any, **attributes: Any) -> list[Any]:
    return _Formulas(*inputs, **attributes).forward()


def _backward(*inputs: Any, **attributes: Any) -> list[Any]:
    return _Formulas(*inputs[:4], **attributes).backward(inputs[4])


def _gradient_shapes(x: Value, weight: Value, *_: Any, transposed: int, **__: Any) -> list[Shape]:
    sizes = weight.shape or dims.unknown(2)
    return [sizes, (sizes[not transposed],)]


# Slopes holds the gradient of each row's loss by that row of X. Finding it now saves making the logits again.
LINEAR_CROSS_ENTROPY = define(
    "LinearCrossEntropy",
    INTERNAL_DOMAIN,
    inputs=_INPUTS,
    outputs=(Port("Losses", types=_WIDE), Port("Slopes", True)),
    attributes=_ATTRIBUTES,
    check=_check,
    shapes=lambda x, *_, **__: [_rows(x), x.shape],
    reference=_forward,
    decompose=_forward,
    sized_by=(),
    autocast="always",
)

LINEAR_CROSS_ENTROPY_GRAD = define(
    "LinearCrossEntropyGrad",
    INTERNAL_DOMAIN,
    inputs=(*_INPUTS, Port("dLosses", types=_WIDE)),
    outputs=(Port("dWeight", True, _WIDE), Port("dBias", True, _WIDE)),
    attributes=_ATTRIBUTES,
    check=_check_grad,
    shapes=_gradient_shapes,
    reference=_backward,
    decompose=_backward,
    sized_by=(),
)


@rule("LinearCrossEntropy", INTERNAL_DOMAIN)
def _gradient(node: Node, d_losses: Value, d_slopes: Value | None) -> Gradients:
    if d_slopes is not None:
        return NotImplemented
    (inputs, attributes), x = LINEAR_CROSS_ENTROPY.arguments(node), node.input(0)
    d_weight, d_bias = LINEAR_CROSS_ENTROPY_GRAD(*inputs, d_losses, name=f"{node.name}_grad", **attributes)
    d_x = idioms.widen(node.outputs[1]) * d_losses[:, None]
    return [d_x.astype(x), d_weight.astype(x), None, d_bias.astype(x)]
