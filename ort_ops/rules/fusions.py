"""ONNX Runtime's fused operators (domain com.microsoft), spelled out in standard ones. Attention is apart."""

import math
from typing import Any

from ort_ops.ir import Node, Value, contents, idioms
from ort_ops.ir.handled import refusal
from ort_ops.ir.idioms import shape_of, size_of, widen
from ort_ops.rules.contrib import contrib_expansion, refused_where


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@contrib_expansion("Gelu", "X", "Y")
@contrib_expansion("BiasGelu", "A B", "C")
@contrib_expansion("FastGelu", "X bias", "Y")
def gelu(node: Node) -> list[Value]:
    g, x = node.builder, plus(widen(node.input(0)), widen(node.optional(1)))
    if node.op_type == "FastGelu":
        gate = g.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = g.Erf(x * math.sqrt(0.5))
    return [(x * (gate + 1) * 0.5).astype(node.input(0))]


@contrib_expansion("QuickGelu", "X", "Y", "alpha")
def quick_gelu(node: Node) -> list[Value]:
    x = node.input(0)
    return [x * node.builder.Sigmoid(x * node.attribute("alpha", 1.702))]


def _with_skip(node: Node, bias: Value | None) -> Value:
    # The kernels never broadcast the input, so a skip that is larger must fail.
    return plus(idioms.reshape_like(node.input(0) + node.input(1), node.input(0)), bias)


_SKIP_OUTPUTS = "output mean inv_std_var input_skip_bias_sum"


@contrib_expansion("SkipLayerNormalization", "input skip gamma beta bias", _SKIP_OUTPUTS, "epsilon")
def skip_layer_normalization(node: Node) -> list[Value]:
    total = _with_skip(node, node.optional(4))
    inputs, epsilon = [total, node.input(2), node.optional(3)], node.attribute("epsilon", 1e-12)
    return [*node.builder.node("LayerNormalization", inputs, {"epsilon": epsilon}, 3).outputs, total]


@contrib_expansion("SkipSimplifiedLayerNormalization", "input skip gamma bias", _SKIP_OUTPUTS, "epsilon")
def skip_rms_normalization(node: Node) -> list[Value]:
    total = _with_skip(node, node.optional(3))
    wide = widen(total)
    inverse_rms = 1 / node.builder.Sqrt((wide * wide).mean(-1, keepdims=True) + node.attribute("epsilon", 1e-12))
    return [(wide * inverse_rms).astype(total) * node.input(2), idioms.zeros_like(inverse_rms), inverse_rms, total]


@contrib_expansion(
    "EmbedLayerNormalization",
    "input_ids segment_ids word_embedding position_embedding segment_embedding gamma beta mask position_ids",
    "output mask_index embedding_sum",
    "epsilon mask_index_type",
)
def embed_layer_normalization(node: Node) -> list[Value]:
    g, tokens, segments = node.builder, node.input(0), 0 if node.optional(1) is None else node.input(1)
    places = idioms.arange(size_of(tokens, 1)) if node.optional(8) is None else node.input(8)
    total = node.input(2)[tokens] + node.input(3)[places]
    total = total if node.optional(4) is None else total + node.input(4)[segments]
    y = g.LayerNormalization(total, node.input(5), node.input(6), epsilon=node.attribute("epsilon", 1e-12))
    return [y, tokens.sum(1), total]  # of the mask index, only the type and shape matter here


@contrib_expansion("FusedMatMul", "A B", "Y", "alpha transA transB transBatchA transBatchB")
def fused_matmul(node: Node) -> list[Value]:
    g, a, b, operands = node.builder, node.input(0), node.input(1), []
    if node.attribute("transA") and b.rank in (1, None):
        is_misread = idioms.rank_of(b).equal(1) & (size_of(a, -1) > 1) & (g.vector(1, shape_of(a))[-2:-1] > 1)
        fault = "ONNX Runtime multiplies by a vector wrongly under `transA`; make `B` a matrix of one column"
        a, b = (refused_where(node, is_misread, each, fault) for each in (a, b))
    for x, letter in ((a, "A"), (b, "B")):
        if node.attribute(f"transBatch{letter}"):
            rank = idioms.static_rank(x)
            x = x.transpose(*range(1, rank - 1), 0, rank - 1)
        operands.append(idioms.swap_last_axes(x) if node.attribute(f"trans{letter}") and x.rank != 1 else x)
    y, alpha = g.MatMul(*operands), node.attribute("alpha", 1.0)
    return [y if alpha == 1 else y * alpha]


def _activate(node: Node, x: Value, parameters: dict[str, Any]) -> Value:
    name = node.attribute("activation")
    if name == "Clip":
        return node.builder.Clip(x, *parameters.values())
    if name not in (None, "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Selu", "Softplus", "Softsign"):
        raise refusal(f"its activation {name!r}")
    return x if name is None else node.builder.op(name, x, **parameters)


def _standard_attributes(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if not name.startswith("activation")}


@contrib_expansion(
    "FusedGemm", "A B C", "Y", "alpha beta transA transB activation activation_alpha activation_beta activation_gamma"
)
def fused_gemm(node: Node) -> list[Value]:
    y = node.builder.node("Gemm", node.inputs, _standard_attributes(node)).output
    return [_activate(node, y, {name: node.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")})]


@contrib_expansion(
    "FusedConv", "X W B Z", "Y", "auto_pad dilations group kernel_shape pads strides activation activation_params"
)
def fused_conv(node: Node) -> list[Value]:
    y = plus(node.builder.node("Conv", node.inputs[:3], _standard_attributes(node)).output, node.optional(3))
    return [_activate(node, y, dict(zip(("alpha", "beta"), node.attribute("activation_params", []), strict=False)))]


def _in_rows_of(cache: Value, pairs: Value) -> Value:
    """The kernels step through a cache by the pairs that turn, even where its rows are wider."""
    if contents.integers(size_of(cache, 1).equal(pairs)) == [True]:
        return cache
    return cache.reshape(-1)[: size_of(cache, 0) * pairs].reshape(size_of(cache, 0), pairs)


@contrib_expansion(
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    "output",
    "interleaved num_heads rotary_embedding_dim",
    scale=1.0,
    is_packed_batching=0,
)
def rotary_embedding(node: Node) -> list[Value]:
    g, x, places = node.builder, node.input(0), node.input(1)
    if node.attribute("rotary_embedding_dim", 0) % 2:
        raise refusal("an odd `rotary_embedding_dim`")
    pairs = g.vector(node.attribute("rotary_embedding_dim", 0) // 2 or size_of(node.input(2), 1))
    heads, count = x, node.attribute("num_heads")
    if idioms.static_rank(x) == 3:
        width = size_of(x, 2) / count if node.attribute("rotary_embedding_dim") else pairs * 2
        heads = x.reshape(shape_of(x, 0, 2), size_of(x, 2) / width, width).transpose(0, 2, 1, 3)
    if idioms.static_rank(places) < 2:  # the first position alone
        places = (places + idioms.arange(size_of(heads, 2)))[None]
    cos, sin = (_in_rows_of(node.input(index), pairs)[places][:, None] for index in (2, 3))
    turning, rest = heads[..., : pairs * 2], heads[..., pairs * 2 :]
    interleaved = node.attribute("interleaved") == 1
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else (turning[..., :pairs], turning[..., pairs:])
    halves = [a * cos - b * sin, a * sin + b * cos]
    turned = g.Concat(*(half[..., None] if interleaved else half for half in halves), axis=-1)
    y = g.Concat(idioms.reshape_like(turned, turning), rest, axis=-1)
    return [idioms.reshape_like(y if heads is x else y.transpose(0, 2, 1, 3), x)]
