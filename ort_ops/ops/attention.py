"""FusedAttention: softmax(scale Q K' + Bias) V for each head, on tensors laid out [batch, sequence, heads x size]."""

from typing import Any

from ort_ops.errors import InputError
from ort_ops.ir import Gradients, Node, Value, define, dims, idioms, rule
from ort_ops.ir.dims import Dim, Shape
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape
from ort_ops.ops.attention_formulas import Formulas
from ort_ops.ops.attention_spans import check_mask, spans_shape
from ort_ops.ops.seeded_dropout import SEEDED_DROPOUT
from ort_ops.ops.sum_to_shape import unbroadcast

_INPUTS = (
    Port("Q"),  # or Q, K and V side by side
    Port("K", optional=True),
    Port("V", optional=True),
    Port("Bias", optional=True, types=("wide",)),
    Port("Blanks", optional=True, types=("uint8",)),  # where a score counts as 0, so that Bias replaces it
    # AttentionSpans of the two, which only saves time. Without Bias, each query sees just the keys of its span.
    Port("Spans", optional=True, types=("int64",)),
    Port("Step", optional=True, types=("int64",)),  # with it, the weights pass through SeededDropout
)
# `kv_heads` 0 stands for `heads`. With `guarded`, a row whose softmax is NaN gives zeros.
_ATTRIBUTES = {
    "heads": 1,
    "kv_heads": 0,
    "scale": 1.0,
    "guarded": 0,
    "tf32": 0,
    "dropout": 0.0,
    **SEEDED_DROPOUT.attributes,
}
_LAYOUT = "Give it the axes [batch, sequence, heads x size]."


def _head_size(name: str, tensor: Any, heads: int) -> int | None:
    if tensor.shape is None or not isinstance(width := tensor.shape[2], int):
        return None
    if width % heads:
        raise InputError(f"{name} has width {width}, which does not split into {heads} heads.")
    return width // heads


def _sizes(tensor: Any) -> Shape:
    return dims.unknown(3) if tensor.shape is None else tuple(tensor.shape)


def _check_dropout(step: Any, dropout: float, keys: list[int], **_: Any) -> None:
    if not 0 <= dropout < 1:
        raise InputError(f"dropout is {dropout:g}, but must be at least 0 and below 1.")
    if dropout and step is None:
        raise InputError("dropout needs Step.")
    SEEDED_DROPOUT.check(None, step, None, keys)


def _check(q: Any, k: Any, v: Any, bias: Any, blanks: Any, spans: Any, step: Any, **attributes: Any) -> None:
    _check_dropout(step, **attributes)
    heads, kv_heads = attributes["heads"], attributes["kv_heads"] or attributes["heads"]
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise InputError(f"heads is {heads}, but must be a positive multiple of kv_heads, {kv_heads}.")
    if (k is None) != (v is None):
        raise InputError("K and V come together. Give both, or pack both into Q.")
    for name, tensor in (("Q", q), ("K", k), ("V", v)):
        check_rank(name, tensor, 3, remedy=_LAYOUT)
    size = _head_size("Q", q, heads + 2 * kv_heads * (k is None))
    batch, queries, keys = *_sizes(q)[:2], _sizes(q if k is None else k)[1]
    if k is not None:
        check_same_shape("K", k, "a key tensor", (batch, keys, dims.fresh() if size is None else size * kv_heads))
        check_same_shape("V", v, "a value tensor", (batch, keys, _sizes(v)[2]))
        _head_size("V", v, kv_heads)
    check_mask(bias, blanks)
    if bias is None:
        check_same_shape("Spans", spans, "a span table", (batch, 1, queries, 3))
    if bias is not None and bias.shape is not None:
        scores = (batch, heads, queries, keys)
        if any(own != 1 and dims.differ(own, full) for own, full in zip(bias.shape, scores, strict=True)):
            raise InputError(
                f"Bias has shape {dims.show(bias.shape)}, which does not broadcast to {dims.show(scores)}."
            )
        check_same_shape("Spans", spans, "the summary", spans_shape(bias))


def _shapes(q: Any, k: Any, v: Any, *mask: Any, heads: int, kv_heads: int, **_: Any) -> list[Shape]:
    kv_heads, (batch, queries, _width) = kv_heads or heads, _sizes(q)
    size = _head_size("Q", q, heads + 2 * kv_heads) if v is None else _head_size("V", v, kv_heads)
    width: Dim = dims.fresh() if size is None else size * heads
    return [(batch, queries, width), (batch, heads, queries, 2)]


def _check_grad(d_out: Any, out: Any, stats: Any, *inputs: Any, **attributes: Any) -> None:
    _check(*inputs, **attributes)
    out_shape, stats_shape = _shapes(*inputs, **attributes)
    check_same_shape("dOut", d_out, "the output", out_shape)
    check_same_shape("Out", out, "the output", out_shape)
    check_same_shape("Stats", stats, "the summary", stats_shape)


def _shapes_grad(d_out: Any, out: Any, stats: Any, q: Any, k: Any, v: Any, *mask: Any, **_: Any) -> list[Shape]:
    return [_sizes(q), *((*_sizes(q)[:2], 0) if each is None else _sizes(each) for each in (k, v))]


def _forward(*inputs: Any, **attributes: Any) -> list[Any]:
    return Formulas(*inputs, **attributes).forward()


def _backward(d_out: Any, out: Any, stats: Any, *inputs: Any, **attributes: Any) -> list[Any]:
    formulas = Formulas(*inputs, **attributes)
    return formulas.backward(*formulas.score_gradient(d_out, out, stats))


# Stats holds each row's largest score and its sum of exp(score - largest). One log-sum-exp would not do:
# in a row that is all the lowest float, the logarithm rounds away.
FUSED_ATTENTION = define(
    "FusedAttention",
    INTERNAL_DOMAIN,
    inputs=_INPUTS,
    outputs=(Port("Out"), Port("Stats", optional=True, types=("wide",))),
    attributes=_ATTRIBUTES,
    check=_check,
    shapes=_shapes,
    reference=_forward,
    decompose=_forward,
    sized_by=(),
    autocast="always",
)

# If K and V are packed into Q, then so are their gradients into dQ, and dK and dV are empty.
FUSED_ATTENTION_GRAD = define(
    "FusedAttentionGrad",
    INTERNAL_DOMAIN,
    inputs=(Port("dOut"), Port("Out"), Port("Stats", types=("wide",)), *_INPUTS),
    outputs=tuple(Port(name, optional=True) for name in ("dQ", "dK", "dV")),
    attributes=_ATTRIBUTES,
    check=_check_grad,
    shapes=_shapes_grad,
    reference=_backward,
    decompose=_backward,
    sized_by=(),
)


def _shapes_with_scores(*inputs: Any, **attributes: Any) -> list[Shape]:
    _, _, _, q, k, _, bias, blanks, spans, _ = inputs
    _check_grad(*inputs, **attributes)
    if bias is None or blanks is not None or spans is not None:
        raise InputError("needs Bias, and takes neither Blanks nor Spans.")
    scores = _sizes(q)[0], attributes["heads"], _sizes(q)[1], _sizes(q if k is None else k)[1]
    return [*_shapes_grad(*inputs), scores]


def _backward_with_scores(d_out: Any, out: Any, stats: Any, *inputs: Any, **attributes: Any) -> list[Any]:
    formulas = Formulas(*inputs, **attributes)
    d_scores, *rest = formulas.score_gradient(d_out, out, stats)
    return [*formulas.backward(d_scores, *rest), d_scores]


# For a bias that trains, whose gradient is a sum of that of the scores.
BIASED_ATTENTION_GRAD = define(
    "BiasedAttentionGrad",
    INTERNAL_DOMAIN,
    inputs=FUSED_ATTENTION_GRAD.inputs,
    outputs=(*FUSED_ATTENTION_GRAD.outputs, Port("dScores", types=("wide",))),
    attributes=_ATTRIBUTES,
    check=_shapes_with_scores,
    shapes=_shapes_with_scores,
    reference=_backward_with_scores,
    decompose=_backward_with_scores,
    sized_by=(),
)


@rule("FusedAttention", INTERNAL_DOMAIN)
def _gradient(node: Node, d_out: Value | None, d_stats: Value | None) -> Gradients:
    inputs, attributes = FUSED_ATTENTION.arguments(node)
    out, stats = node.outputs
    d_out = idioms.zeros_like(out) if d_out is None else d_out
    found: list[Any] = [None] * 3
    if d_stats is None and any(node.wanted[3:4]) and inputs[4] is None:
        operands = *inputs[:5], None, inputs[6]
        *found, d_scores = BIASED_ATTENTION_GRAD(d_out, out, stats, *operands, name=f"{node.name}_grad", **attributes)
        return [*found, unbroadcast(d_scores, node.input(3))]
    if d_stats is None:
        found = FUSED_ATTENTION_GRAD(d_out, out, stats, *inputs, name=f"{node.name}_grad", **attributes)
        if not any(node.wanted[3:]):
            return found
    formulas = Formulas(*inputs, **attributes)
    d_scores, *rest = formulas.score_gradient(d_out, out, stats)
    if d_stats is not None:
        d_scores += formulas.stats_gradient(d_stats, stats)
        found = [each.astype(out) for each in formulas.backward(d_scores, *rest)]
    return [*found, lambda: unbroadcast(d_scores, node.input(3))]
