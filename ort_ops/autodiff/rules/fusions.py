"""ONNX Runtime's fused operators (domain com.microsoft), spelled out in standard ones. Attention is apart."""

import math
from typing import Any

from ort_ops.errors import GradientError
from ort_ops.graph import idioms
from ort_ops.graph.idioms import shape_of, size_of, widen
from ort_ops.graph.registry import expansion
from ort_ops.graph.value import Node, Value

DOMAIN = "com.microsoft"


def plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@expansion("Gelu", DOMAIN)
@expansion("BiasGelu", DOMAIN)
@expansion("FastGelu", DOMAIN)
def gelu(node: Node) -> list[Value]:
    g, x = node.builder, plus(widen(node.input(0)), widen(node.optional(1)))
    if node.op_type == "FastGelu":
        gate = g.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi))
    else:
        gate = g.Erf(x * math.sqrt(0.5))
    return [(x * (gate + 1) * 0.5).astype(node.input(0))]


@expansion("QuickGelu", DOMAIN)
def quick_gelu(node: Node) -> list[Value]:
    x = node.input(0)
    return [x * node.builder.Sigmoid(x * node.attribute("alpha", 1.702))]


@expansion("SkipLayerNormalization", DOMAIN)
def skip_layer_normalization(node: Node) -> list[Value]:
    total = plus(node.input(0) + node.input(1), node.optional(4))
    inputs, epsilon = [total, node.input(2), node.optional(3)], node.attribute("epsilon", 1e-12)
    return [*node.builder.node("LayerNormalization", inputs, {"epsilon": epsilon}, 3).outputs, total]


@expansion("SkipSimplifiedLayerNormalization", DOMAIN)
def skip_rms_normalization(node: Node) -> list[Value | None]:
    total = plus(node.input(0) + node.input(1), node.optional(3))
    wide = widen(total)
    inverse_rms = 1 / node.builder.Sqrt((wide * wide).mean(-1, keepdims=True) + node.attribute("epsilon", 1e-12))
    return [(wide * inverse_rms).astype(total) * node.input(2), None, inverse_rms, total]


@expansion("EmbedLayerNormalization", DOMAIN)
def embed_layer_normalization(node: Node) -> list[Value | None]:
    g, tokens, segments = node.builder, node.input(0), node.optional(1)
    places = idioms.arange(size_of(tokens, 1)) if node.optional(8) is None else node.input(8)
    total = plus(node.input(2)[tokens] + node.input(3)[places], None if segments is None else node.input(4)[segments])
    y = g.LayerNormalization(total, node.input(5), node.input(6), epsilon=node.attribute("epsilon", 1e-12))
    return [y, tokens.sum(1), total]  # of the mask index, only the type and shape matter here


@expansion("FusedMatMul", DOMAIN)
def fused_matmul(node: Node) -> list[Value]:
    operands = []
    for index, letter in enumerate("AB"):
        x = node.input(index)
        if node.attribute(f"transBatch{letter}"):
            rank = idioms.static_rank(x)
            x = x.transpose(*range(1, rank - 1), 0, rank - 1)
        operands.append(idioms.swap_last_axes(x) if node.attribute(f"trans{letter}") and x.rank != 1 else x)
    y, alpha = node.builder.MatMul(*operands), node.attribute("alpha", 1.0)
    return [y if alpha == 1 else y * alpha]


def _activate(node: Node, x: Value, parameters: dict[str, Any]) -> Value:
    name = node.attribute("activation")
    if name == "Clip":
        return node.builder.Clip(x, *parameters.values())
    if name not in (None, "Relu", "Tanh", "Sigmoid", "LeakyRelu", "HardSigmoid", "Elu", "Selu", "Softplus", "Softsign"):
        raise GradientError(f"no gradient rule for the activation {name!r}")
    return x if name is None else node.builder.op(name, x, **parameters)


def _standard_attributes(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if not name.startswith("activation")}


@expansion("FusedGemm", DOMAIN)
def fused_gemm(node: Node) -> list[Value]:
    y = node.builder.node("Gemm", node.inputs, _standard_attributes(node)).output
    return [_activate(node, y, {name: node.attribute(f"activation_{name}") for name in ("alpha", "beta", "gamma")})]


@expansion("FusedConv", DOMAIN)
def fused_conv(node: Node) -> list[Value]:
    y = plus(node.builder.node("Conv", node.inputs[:3], _standard_attributes(node)).output, node.optional(3))
    return [_activate(node, y, dict(zip(("alpha", "beta"), node.attribute("activation_params", []), strict=False)))]


@expansion("RotaryEmbedding", DOMAIN)
def rotary_embedding(node: Node) -> list[Value]:
    g, x, places = node.builder, node.input(0), node.input(1)
    if node.attribute("scale", 1.0) != 1 or node.attribute("is_packed_batching"):
        raise GradientError("no gradient rule with `scale` or `is_packed_batching`")
    pairs = g.vector(node.attribute("rotary_embedding_dim", 0) // 2 or size_of(node.input(2), 1))
    heads, count = x, node.attribute("num_heads")
    if idioms.static_rank(x) == 3:
        width = size_of(x, 2) / count if node.attribute("rotary_embedding_dim") else pairs * 2
        heads = x.reshape(shape_of(x, 0, 2), size_of(x, 2) / width, width).transpose(0, 2, 1, 3)
    if idioms.static_rank(places) < 2:  # the first position alone
        places = (places + idioms.arange(size_of(heads, 2)))[None]
    cos, sin = (node.input(index)[places][:, None, :, :pairs] for index in (2, 3))
    turning, rest = heads[..., : pairs * 2], heads[..., pairs * 2 :]
    interleaved = node.attribute("interleaved")
    a, b = (turning[..., ::2], turning[..., 1::2]) if interleaved else (turning[..., :pairs], turning[..., pairs:])
    halves = [a * cos - b * sin, a * sin + b * cos]
    turned = g.Concat(*(half[..., None] if interleaved else half for half in halves), axis=-1)
    y = g.Concat(idioms.reshape_like(turned, turning), rest, axis=-1)
    return [idioms.reshape_like(y if heads is x else y.transpose(0, 2, 1, 3), x)]
