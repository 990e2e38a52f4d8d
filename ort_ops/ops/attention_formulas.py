"""The formulas of FusedAttention and its gradient, which serve as reference and as decomposition."""

from typing import Any

import numpy as np

from ort_ops.ir import Value, dtypes, idioms
from ort_ops.ir.idioms import size_of
from ort_ops.ops.seeded_dropout import SEEDED_DROPOUT


class _Arrays:
    """What the formulas below need, for NumPy."""

    exp, isnan, where = np.exp, np.isnan, staticmethod(np.where)

    def arange(self, count: Any) -> Any:
        return np.arange(count)

    def size(self, x: Any, axis: int) -> Any:
        return x.shape[axis]

    def part(self, width: Any, count: int) -> Any:
        return width // count

    def join(self, parts: list[Any], axis: int) -> Any:
        return np.concatenate(parts, axis)

    def operand(self, x: Any, rank: int) -> Any:
        return x

    def is_zero(self, x: Any) -> Any:
        return x == 0

    def peak(self, scores: Any) -> Any:
        """Each row's largest score, or 0 if it has none above -inf."""
        largest = scores.max(3, keepdims=True, initial=-np.inf)
        return np.where(largest > -np.inf, largest, 0)

    def drop(self, x: Any, step: Any, ratio: float, keys: list[int]) -> Any:
        return SEEDED_DROPOUT.reference(x, step, ratio, keys)[0]


class _Values:
    """The same for graph values."""

    def arange(self, count: Value) -> Value:
        return idioms.arange(count)

    def exp(self, x: Value) -> Value:
        return x.builder.Exp(x)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        return condition.builder.Where(condition, a, b)

    def isnan(self, x: Value) -> Value:
        return ~x.equal(x)

    def size(self, x: Value, axis: int) -> Value:
        return size_of(x, axis)

    def part(self, width: Value, count: int) -> Value:
        return width / count

    def join(self, parts: list[Value], axis: int) -> Value:
        return parts[0].builder.Concat(*parts, axis=axis)

    def operand(self, x: Value | None, rank: int) -> Any:
        return idioms.widen(idioms.with_rank(x, rank))

    def is_zero(self, x: Value) -> Value:
        return ~x.astype(dtypes.BOOL) if dtypes.is_exact(x.dtype) else x.equal(0)

    def peak(self, scores: Value) -> Value:
        # On CUDA, ReduceMax never gives -inf.
        visible = (scores > -np.inf).astype(dtypes.FLOAT).sum(3, keepdims=True)
        return idioms.masked(scores.max(3, keepdims=True), visible > 0)

    def drop(self, x: Value, step: Value, ratio: float, keys: list[int]) -> Value:
        return SEEDED_DROPOUT.decompose(x, step, x.builder.constant(ratio, dtypes.DOUBLE), keys)[0]


class Formulas:
    """Attention and its gradient, on arrays or on values. Inside, tensors are [batch, heads, sequence, size]."""

    def __init__(
        self, q: Any, k: Any, v: Any, bias: Any, blanks: Any, spans: Any, step: Any, **attributes: Any
    ) -> None:
        on: Any = _Values() if isinstance(q, Value) else _Arrays()
        self.on = on
        self.heads = heads = attributes["heads"]
        self.kv_heads, self.scale, self.guarded = (
            attributes["kv_heads"] or heads,
            attributes["scale"],
            attributes["guarded"],
        )
        self.packed, self.blanks = k is None, blanks
        self.dropout = None if step is None else (step, float(np.float32(attributes["dropout"])), attributes["keys"])
        q, k, v = (self.on.operand(each, 3) for each in (q, k, v))
        if self.packed:
            size = self.on.part(self.on.size(q, 2), heads + 2 * self.kv_heads)
            first, second = size * heads, size * (heads + self.kv_heads)
            q, k, v = q[:, :, :first], q[:, :, first:second], q[:, :, second:]
        self.q, self.k, self.v = self._split(q, heads), self._split(k, self.kv_heads), self._split(v, self.kv_heads)
        scores = self._unblanked(self.q * self.scale @ self.k.transpose(0, 1, 3, 2))
        if bias is None and spans is not None:
            keys, spans = self.on.arange(self.on.size(scores, 3)), self.on.operand(spans, 4)
            scores = self.on.where((keys >= spans[..., :1]) & (keys < spans[..., 1:2]), scores, -np.inf)
        self.scores = scores if bias is None else scores + self.on.operand(bias, 4)

    def forward(self) -> list[Any]:
        peak = self.on.peak(self.scores)
        powers = self.on.exp(self.scores - peak)
        total = powers.sum(3, keepdims=True)
        weights = self._divided(powers, total)
        if self.guarded:
            weights = self.on.where(self.on.isnan(weights), 0, weights)
        return [self._merged(self._dropped(weights) @ self.v, self.heads), self.on.join([peak, total], 3)]

    def score_gradient(self, d_out: Any, out: Any, stats: Any) -> tuple[Any, Any, Any]:
        """The gradient of the biased scores, the weights, and `d_out` in heads."""
        d_out, out = (self._split(self.on.operand(each, 3), self.heads) for each in (d_out, out))
        stats = self.on.operand(stats, 4)
        weights = self._divided(self.on.exp(self.scores - stats[..., :1]), stats[..., 1:])
        d_weights = self._dropped(d_out @ self.v.transpose(0, 1, 3, 2))
        return weights * (d_weights - (d_out * out).sum(3, keepdims=True)), weights, d_out

    def stats_gradient(self, d_stats: Value, stats: Value) -> Value:
        """The gradient of the biased scores that arrives through Stats, as only a second derivative's does."""
        peak, total, d_peak, d_total = (self.on.operand(x, 4)[..., i : i + 1] for x in (stats, d_stats) for i in (0, 1))
        ties = self.scores.equal(self.scores.max(3, keepdims=True)).astype(peak)
        share = self._divided(ties, ties.sum(3, keepdims=True))
        return d_total * self.on.exp(self.scores - peak) + (d_peak - d_total * total) * share

    def backward(self, d_scores: Any, weights: Any, d_out: Any) -> list[Any]:
        d_scores = self._unblanked(d_scores) * self.scale
        d_q = self._merged(d_scores @ self.k, self.heads)
        d_k = self._merged(d_scores.transpose(0, 1, 3, 2) @ self.q, self.kv_heads)
        d_v = self._merged(self._dropped(weights).transpose(0, 1, 3, 2) @ d_out, self.kv_heads)
        return [self.on.join([d_q, d_k, d_v], 2), d_q[:, :, :0], d_q[:, :, :0]] if self.packed else [d_q, d_k, d_v]

    def _split(self, x: Any, count: int) -> Any:
        """In `count` heads, each repeated for the query heads that share it."""
        batch, length, width = (self.on.size(x, axis) for axis in range(3))
        x = x.reshape(batch, length, count, self.on.part(width, count)).transpose(0, 2, 1, 3)
        return x if count == self.heads else x[:, np.arange(self.heads) // (self.heads // count)]

    def _merged(self, x: Any, count: int) -> Any:
        """The transpose of `_split`."""
        batch, length, size = (self.on.size(x, axis) for axis in (0, 2, 3))
        if count != self.heads:
            x = x.reshape(batch, count, self.heads // count, length, size).sum(2)
        return x.transpose(0, 2, 1, 3).reshape(batch, length, size * count)

    def _unblanked(self, x: Any) -> Any:
        return x if self.blanks is None else self.on.where(self.on.is_zero(self.blanks), x, 0)

    def _dropped(self, x: Any) -> Any:
        return x if self.dropout is None else self.on.drop(x, *self.dropout)

    def _divided(self, powers: Any, total: Any) -> Any:
        return powers / (self.on.where(self.on.is_zero(total), 1, total) if self.guarded else total)
