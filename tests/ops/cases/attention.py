import numpy as np

from ort_ops.ops.attention import FUSED_ATTENTION
from tests.ops.cases import Case, floats, integers, normal

OP, GRAD, SPANS = "FusedAttention", "FusedAttentionGrad", "AttentionSpans"
HIDDEN = -np.inf


def gradient_inputs(*inputs):
    padded = [*inputs, *[None] * (7 - len(inputs))]
    out, stats = FUSED_ATTENTION.reference(*padded, **FUSED_ATTENTION.attributes)
    return [normal(*out.shape), out, stats, *inputs]


def eighths(*shape):
    """Exact in every float type, so that Stats fits them after rounding too."""
    return np.round(normal(*shape) * 8) / 8


GROUPED = {"heads": 2, "kv_heads": 1, "scale": 0.5}
X = normal(1, 2, 4)
SPANS_ALONE = integers([[[[0, 1, 0], [0, 2, 1], [1, 9, 0]]]])
CASES = [
    Case(
        OP,
        "by-hand",
        [np.zeros((1, 2, 1)), normal(1, 2, 1), floats([[[2], [4]]]), floats([[[[0, 0], [-np.inf, -np.inf]]]])],
        {"guarded": 1},
        expected=[[[[3], [0]]], [[[[0, 2], [0, 0]]]]],
        smooth=False,
    ),
    Case(OP, "packed", [normal(1, 2, 8), None, None, normal(1, 1, 2, 2), np.uint8([[[[0, 1], [0, 0]]]])], GROUPED),
    Case(
        OP,
        "spans-alone",
        [np.zeros((1, 3, 1)), normal(1, 3, 1), floats([[[2], [4], [8]]]), None, None, SPANS_ALONE],
        expected=[[[[2], [3], [6]]], [[[[0, 1], [0, 2], [0, 2]]]]],
        smooth=False,
    ),
    Case(OP, "grouped-spans", [normal(1, 3, 8), None, None, None, None, SPANS_ALONE], GROUPED),
    Case(OP, "no-keys", [normal(1, 2, 2), normal(1, 0, 2), normal(1, 0, 3)], smooth=False),
    Case(OP, "width", [X, X, X], {"heads": 3}, error="Q has width 4, which does not split into 3 heads."),
    Case(OP, "values", [X, X, X[:, :1]], error="V has shape [1, 1, 4], but needs a value tensor's shape, [1, 2, 4]."),
    Case(
        OP,
        "bias",
        [X, X, X, normal(1, 1, 1, 3)],
        error="Bias has shape [1, 1, 1, 3], which does not broadcast to [1, 1, 2, 2].",
    ),
    Case(GRAD, "packed", gradient_inputs(eighths(1, 2, 3), None, None, eighths(1, 1, 1, 2)), costly=True),
    Case(
        "BiasedAttentionGrad",
        "plain",
        gradient_inputs(eighths(1, 2, 1), eighths(1, 3, 1), eighths(1, 3, 2), eighths(1, 1, 1, 3)),
        costly=True,
    ),
    Case(SPANS, "plain", [floats([[[[0, 0], [0, 1]]]])], expected=[integers([[[[0, 2, 0], [0, 2, 1]]]])]),
    Case(
        SPANS,
        "hidden",
        [
            floats([[[[HIDDEN, 0, HIDDEN], [0, HIDDEN, 0], [HIDDEN] * 3, [0, 0, HIDDEN]]]]),
            np.eye(4, 3, -3, np.uint8)[None, None],
        ],
        expected=[[[[[1, 2, 0], [0, 3, 1], [0, 3, 1], [0, 2, 1]]]]],
        smooth=False,
    ),
]
