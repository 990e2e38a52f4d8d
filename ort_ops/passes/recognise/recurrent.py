"""LSTM and GRU layers, as a Linear for all times and a Recurrence."""

from typing import Any

from ort_ops.ir import Miss, Node, Results, Value, dtypes, idioms, pattern
from ort_ops.ir.formulas import op
from ort_ops.ir.idioms import size_of, widen
from ort_ops.ops.linear import LINEAR
from ort_ops.ops.recurrence import RECURRENCE

_USUAL = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _check(node: Node, directions: int) -> None:
    usual = _USUAL[node.op_type] * directions
    if [name.lower() for name in node.attribute("activations") or usual] != usual:
        raise Miss("it has unusual activations")
    if node.attribute("clip") is not None or node.attribute("input_forget") or node.optional(7) is not None:
        raise Miss("it has clip, input_forget or peepholes")
    if node.op_type == "GRU" and not node.attribute("linear_before_reset"):
        raise Miss("it resets before its product")


@pattern("a recurrent layer", op["GRU", "LSTM"]().where(lambda node: node.input(0).dtype in dtypes.FLOATS))
def layer(node: Node) -> Results:
    g, is_gru, directions = node.builder, node.op_type == "GRU", 1 + (node.attribute("direction") == "bidirectional")
    _check(node, directions)
    ranks = enumerate((3, 3, 3, 2, 1, 3, 3))
    x, weights, recurrence, bias, lengths, *initial = (idioms.with_rank(node.optional(i), rank) for i, rank in ranks)
    if batch_first := node.attribute("layout"):
        x, *initial = (None if value is None else value.transpose(1, 0, 2) for value in (x, *initial))
    steps, batch, size = size_of(x, 0), size_of(x, 1), size_of(recurrence, 2)
    shared, own = None, idioms.full(g.vector(directions, size), 0, widen(x))
    if bias is not None:
        given, recalled = (bias.reshape(directions, 2, -1)[:, side] for side in (0, 1))
        if is_gru:  # the candidate's recurrent bias is scaled by the reset gate
            own, recalled = widen(recalled[:, size * 2 :]), idioms.pad(recalled[:, : size * 2], [0], size, [1])
        shared = (given + recalled).reshape(-1)
    projected = LINEAR(x, g.Flatten(weights, axis=2), shared, transposed=1, name=f"{node.name}_inputs")[0]
    zeros = idioms.full(g.vector(directions, batch, size), 0, x)
    hidden, cell = (zeros if value is None else value.reshape(directions, batch, size) for value in initial)
    lengths = None if lengths is None else lengths.astype(dtypes.INT64)
    attributes: dict[str, Any] = {
        "gru": int(is_gru),
        "reverse": int(node.attribute("direction") == "reverse"),
        "name": node.name,
    }
    y, *last = RECURRENCE(projected, recurrence, hidden, widen(hidden if is_gru else cell), own, lengths, **attributes)[
        :3
    ]

    def final(state: Value) -> Value:
        state = state.astype(x) if lengths is None else idioms.masked(state.astype(x), lengths[:, None] > 0)
        return state.transpose(1, 0, 2) if batch_first else state

    y = y.reshape(steps, batch, directions, size).transpose(*((1, 0, 2, 3) if batch_first else (0, 2, 1, 3)))
    return [y, *map(final, last)][: len(node.outputs)]
