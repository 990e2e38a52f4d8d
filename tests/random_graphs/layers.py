"""Moves that spell a layer out as exporters do, and often get it slightly wrong, so that no pattern may take it."""

import math

import numpy as np

from tests.random_graphs.draft import MOST_ELEMENTS, need
from tests.random_graphs.operators import (
    SIZES,
    any_axis,
    batch_norm,
    convolution,
    matrix,
    move,
    partner,
    scale_and_bias,
    smaller,
    window,
)


def _commuted(d, operator, a, b):
    return operator(*d.pick([(a, b), (b, a)]))


def _nearly(d, right, *wrong):
    return d.pick(wrong) if d.chance(0.1) else right


def _exposed(d, x):
    """Later moves may read this inner value, which a fused operator must then not lose."""
    d.earlier += [x] * d.chance(0.3)
    return x


@move(5)
def linear(d, x, width=None):
    need(x.rank)
    depth, width = x.shape[-1], width or d.pick(SIZES)
    need(x.value.numel() // depth * width <= MOST_ELEMENTS)
    if x.rank > 2 and d.chance(0.2):
        flat = d.Gemm(d.Reshape(x, [-1, depth]), matrix(d, depth, width), d.normal([width]))
        return d.Reshape(_exposed(d, flat), d.Concat(d.Shape(x, start=0, end=-1), [width], axis=0))
    weight = d.Transpose(matrix(d, width, depth), perm=[1, 0]) if d.chance(0.2) else matrix(d, depth, width)
    y = _exposed(d, d.MatMul(x, weight))
    return _commuted(d, d.Add, y, d.normal(_nearly(d, [width], smaller(d, y.shape)))) if d.chance(0.7) else y


@move(2)
def gated_activation(d, x):
    kind = d.pick(["silu", "gelu", "gelu_tanh"])
    if kind == "silu":
        return _commuted(d, d.Mul, x, _exposed(d, d.Sigmoid(_nearly(d, x, d.Mul(x, 1.702), partner(d, x)))))
    if kind == "gelu":
        gate = d.Erf(d.Div(x, _nearly(d, math.sqrt(2), 1.5)))
    else:
        cubic = d.Mul(d.Pow(x, _nearly(d, 3.0, 2.0)), _nearly(d, 0.044715, 0.06))
        gate = d.Tanh(d.Mul(_commuted(d, d.Add, x, cubic), math.sqrt(2 / math.pi)))
    factors = [x, d.Add(_exposed(d, gate), _nearly(d, 1.0, 0.5)), _nearly(d, 0.5, np.full([1] * (x.rank + 1), 0.5))]
    first, second, third = (factors[index] for index in d.random.permutation(3))
    return d.Mul(d.Mul(first, second), third)


@move(3)
def row_norm(d, x):
    need(x.rank)
    if d.chance(0.5):
        x = _exposed(d, _commuted(d, d.Add, x, partner(d, x)))
    scale, bias = scale_and_bias(d, *_nearly(d, x.shape[-1:], smaller(d, x.shape)))
    if d.chance(0.3) and scale.shape == x.shape[-1:]:
        return d.LayerNormalization(x, scale, bias, axis=-1, epsilon=1e-3)

    def mean(x):
        return d.ReduceMean(x, [_nearly(d, -1, any_axis(d, x))], keepdims=1)

    centred = _exposed(d, d.Sub(x, mean(x))) if d.chance(0.6) else x
    deviation = _nearly(d, centred, x)
    root = d.Sqrt(d.Add(mean(d.Pow(deviation, 2.0) if d.chance(0.5) else d.Mul(deviation, deviation)), 2.0**-10))
    unit = d.Div(centred, root) if d.chance(0.5) else _commuted(d, d.Mul, centred, d.Reciprocal(root))
    y = _exposed(d, _commuted(d, d.Mul, _exposed(d, unit), scale))
    return _commuted(d, d.Add, y, bias) if d.chance(0.6) else y


def _masked(d, scores):
    queries, keys = scores.shape[-2:]
    causal = np.tri(queries, keys, max(0, keys - queries), bool)
    seen = d.random.random([*smaller(d, scores.shape[:-2]), d.pick([1, queries]), keys]) < 0.7
    seen[..., 0] = True
    visible, role = d.pick([causal, seen]), d.pick(["input", "constant"])
    hidden = d.pick([-1e4, -np.inf, float(np.finfo(d.dtype).min)])
    return d.pick(
        [
            lambda: _commuted(d, d.Add, scores, d.leaf(np.where(visible, 0.0, hidden), role)),
            lambda: d.Where(d.leaf(visible, role), scores, hidden),
            lambda: d.Where(d.leaf(~visible, role), hidden, scores),
            lambda: d.Add(scores, d.normal(smaller(d, scores.shape), d.pick(["weight", "input"]))),
        ]
    )()


@move(4)
def attention(d, x):
    need(x.rank == 3)
    (batch, queries, _), heads, size = x.shape, d.between(1, 4), d.pick([1, 3, 8, 16, 24, 32, 64, 128, 130])
    memory = x if d.chance(0.6) else d.normal([d.pick([batch, 1]), d.pick(SIZES), d.pick(SIZES)], "input")
    need(batch * heads * queries * memory.shape[1] <= MOST_ELEMENTS)
    shared = heads if d.chance(0.8) else 1
    if memory is x and shared == heads and d.chance(0.3):
        parts = d.node("Split", linear(d, x, 3 * heads * size), [heads * size] * 3, axis=-1)
    else:
        parts = linear(d, x, heads * size), linear(d, memory, shared * size), linear(d, memory, shared * size)
    q, k, v = parts
    is_flat = heads == 1 and d.chance(0.5)
    if is_flat:
        k = d.Transpose(k, perm=[0, 2, 1])
    else:
        q, k, v = (d.reshape(_exposed(d, each), 2, each.shape[2] // size, size) for each in parts)
        q, k, v = (
            d.Transpose(q, perm=[0, 2, 1, 3]),
            d.Transpose(k, perm=[0, 2, 3, 1]),
            d.Transpose(v, perm=[0, 2, 1, 3]),
        )
    scores = d.pick(
        [
            lambda: d.Div(d.MatMul(q, k), size**0.5),
            lambda: d.MatMul(d.Mul(q, size**-0.25), d.Mul(k, size**-0.25)),
            lambda: d.Mul(d.MatMul(q, k), d.normal([], scale=0.1, mean=size**-0.5)),
        ]
    )()
    scores = _masked(d, _exposed(d, scores)) if d.chance(0.6) else scores
    mixed = d.MatMul(_exposed(d, d.Softmax(scores, axis=-1)), v)
    return mixed if is_flat or d.chance(0.1) else d.reshape(d.Transpose(mixed, perm=[0, 2, 1, 3]), 2, heads * size)


@move(5)
def convolution_block(d, x):
    y = _exposed(d, convolution(d, x))
    if d.chance(0.8):
        y = _exposed(d, batch_norm(d, y))
    if d.chance(0.5):
        y = _commuted(d, d.Add, y, x if x.shape == y.shape else partner(d, y))
    if d.chance(0.7):
        y = _exposed(d, d.Relu(y))
    if d.chance(0.4):
        taps, spacing = window(d, y)
        y = d.MaxPool(y, kernel_shape=taps, **spacing)
    return y


@move(2)
def squeeze_and_excitation(d, x):
    need(2 < x.rank < 6)
    spatial = list(range(2, x.rank))
    pooled = d.Flatten(d.GlobalAveragePool(x), axis=1) if d.chance(0.5) else d.ReduceMean(x, spatial, keepdims=0)
    gate = d.Sigmoid(linear(d, d.Relu(linear(d, pooled)), x.shape[1]))
    return _commuted(d, d.Mul, x, d.reshape(gate, 2, *[1] * len(spatial)))


@move(1)
def tied_scores(d, x):
    tables = [node.inputs[0] for node in d.nodes if node.op_type == "Gather" and node.inputs[0].role == "weight"]
    need(x.rank and tables and tables[0].rank == 2)
    need(x.value.numel() // x.shape[-1] * tables[0].shape[0] <= MOST_ELEMENTS)
    return d.MatMul(linear(d, x, tables[0].shape[1]), d.Transpose(tables[0], perm=[1, 0]))
