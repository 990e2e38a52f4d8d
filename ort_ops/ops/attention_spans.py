"""AttentionSpans: reads a mask once, so that the attention of every layer can skip what it hides."""

from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Shape, Value, define, dtypes, idioms
from ort_ops.ir.operator import INTERNAL_DOMAIN, Port, check_rank, check_same_shape

# A key whose bias is at most HIDDEN gets a weight of exactly 0, if another of its row is above SEEN.
HIDDEN, SEEN = -(2.0**100), -(2.0**99)


def check_mask(bias: Any, blanks: Any) -> None:
    check_rank("Bias", bias, 4, remedy="Give it the axes [batch, heads, queries, keys]; each may be 1.")
    if bias is not None:
        check_same_shape("Blanks", blanks, "Bias", bias.shape)
    elif blanks is not None:
        raise InputError("Blanks needs Bias.")


def spans_shape(bias: Any) -> Shape | None:
    return None if bias.shape is None else (*bias.shape[:3], 3)


def _reference(bias: np.ndarray, blanks: np.ndarray | None) -> list[np.ndarray]:
    keys, count = np.arange(bias.shape[-1]), bias.shape[-1]
    kept = ~((bias <= HIDDEN) & (bias > SEEN).any(-1, keepdims=True))
    begin = np.where(kept, keys, count).min(-1, initial=count)
    end = np.where(kept, keys + 1, 0).max(-1, initial=0)
    plain = (bias == 0) if blanks is None else (bias == 0) & (blanks == 0)
    return [np.stack([begin, end, plain.sum(-1) != end - begin], -1).astype(np.int64)]


def _decompose(bias: Value, blanks: Value | None) -> list[Value]:
    def count(mask: Value) -> Value:
        return mask.astype(dtypes.INT64).sum(3, keepdims=True)

    g, bias = bias.builder, idioms.widen(idioms.with_rank(bias, 4))
    kept = ~((bias <= HIDDEN) & (count(bias > SEEN) > 0))
    so_far = g.CumSum(kept.astype(dtypes.INT64), 3)
    begin = count(so_far.equal(0))
    end = g.Min(count(so_far < count(kept)) + 1, idioms.size_of(bias, 3))
    plain = bias.equal(0) if blanks is None else bias.equal(0) & ~blanks.astype(dtypes.BOOL)
    return [g.Concat(begin, end, (~count(plain).equal(end - begin)).astype(dtypes.INT64), axis=3)]


# For each row of Bias: its first key that counts, the one after its last, and whether Bias has to be read between them.
ATTENTION_SPANS = define(
    "AttentionSpans",
    INTERNAL_DOMAIN,
    inputs=(Port("Bias"), Port("Blanks", optional=True, types=("uint8",))),
    outputs=(Port("Spans", types=("int64",)),),
    check=check_mask,
    shapes=lambda bias, blanks: [spans_shape(bias)],
    reference=_reference,
    decompose=_decompose,
    sized_by=(),
)
