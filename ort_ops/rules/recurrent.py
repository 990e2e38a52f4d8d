"""RNN, GRU and LSTM, spelled out as a Scan over time so that they can be differentiated."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ort_ops.errors import GradientError
from ort_ops.ir import Node, Value, dtypes, expansion, idioms
from ort_ops.ir.idioms import size_of, widen

Activation = Callable[[Value], Value]

# Each activation, and ONNX Runtime's defaults for the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float, ...]]] = {
    "relu": (lambda g, x: g.Relu(x), ()),
    "tanh": (lambda g, x: g.Tanh(x), ()),
    "sigmoid": (lambda g, x: g.Sigmoid(x), ()),
    "softsign": (lambda g, x: g.Softsign(x), ()),
    "softplus": (lambda g, x: g.Softplus(x), ()),
    "affine": (lambda g, x, alpha, beta: x * alpha + beta, (0.0, 0.0)),
    "scaledtanh": (lambda g, x, alpha, beta: g.Tanh(x * beta) * alpha, (0.0, 0.0)),
    "hardsigmoid": (lambda g, x, alpha, beta: g.HardSigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "leakyrelu": (lambda g, x, alpha: g.LeakyRelu(x, alpha=alpha), (0.01,)),
    "thresholdedrelu": (lambda g, x, alpha: g.ThresholdedRelu(x, alpha=alpha), (0.0,)),
    "elu": (lambda g, x, alpha: g.Elu(x, alpha=alpha), (1.0,)),
}
_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def _activations(node: Node, directions: int) -> Iterator[Activation]:
    supplies = [iter(node.attribute(name) or ()) for name in ("activation_alpha", "activation_beta")]
    for name in node.attribute("activations") or _DEFAULT_ACTIVATIONS[node.op_type] * directions:
        if name.lower() not in _ACTIVATIONS:
            raise GradientError(f"no gradient rule for the activation {name!r}")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        yield lambda x, function=function, parameters=parameters: function(x.builder, x, *parameters)  # type: ignore[misc]


@dataclass
class _Cell:
    """One direction's step: from the projected input and the state to the next state."""

    node: Node
    activations: list[Activation]
    recurrence: Value  # [gates * hidden, hidden]
    recurrence_bias: Value | None
    peepholes: Value | None

    def _clip(self, x: Value) -> Value:
        limit = self.node.attribute("clip")
        return x if limit is None else x.builder.Clip(x, -limit, limit)

    def _recur(self, hidden: Value, weights: Value, bias: Value | None) -> Value:
        return hidden.builder.Gemm(hidden, weights, bias, transB=1)

    def rnn(self, projected: Value, hidden: Value) -> list[Value]:
        return [self.activations[0](self._clip(projected + self._recur(hidden, self.recurrence, self.recurrence_bias)))]

    def gru(self, projected: Value, hidden: Value) -> list[Value]:
        gate, activate = self.activations
        x_update, x_reset, x_new = _split(projected, 3, axis=1)
        weights = _split(self.recurrence, 3)
        biases: list[Any] = [None] * 3 if self.recurrence_bias is None else _split(self.recurrence_bias, 3)
        update = gate(self._clip(x_update + self._recur(hidden, weights[0], biases[0])))
        reset = gate(self._clip(x_reset + self._recur(hidden, weights[1], biases[1])))
        if self.node.attribute("linear_before_reset"):
            recalled = reset * self._recur(hidden, weights[2], biases[2])
        else:
            recalled = self._recur(reset * hidden, weights[2], biases[2])
        return [(1 - update) * activate(self._clip(x_new + recalled)) + update * hidden]

    def lstm(self, projected: Value, hidden: Value, cell: Value) -> list[Value]:
        gate, activate, squash = self.activations
        gates = _split(projected + self._recur(hidden, self.recurrence, self.recurrence_bias), 4, axis=1)
        peepholes = None if self.peepholes is None else _split(self.peepholes, 3)

        def opened(index: int, seen: Value) -> Value:
            return gate(self._clip(gates[index] if peepholes is None else gates[index] + peepholes[index] * seen))

        admit = opened(0, cell)
        keep = 1 - admit if self.node.attribute("input_forget") else opened(2, cell)
        cell = keep * cell + admit * activate(self._clip(gates[3]))
        return [opened(1, cell) * squash(cell), cell]


def _split(x: Value, parts: int, axis: int = 0) -> list[Value]:
    return x.builder.node("Split", [x], {"axis": axis, "num_outputs": parts}, parts).outputs


def _run(cell: _Cell, projected: Value, state: list[Value], lengths: Value | None, reverse: bool) -> list[Value]:
    """The final state, then the hidden state at each time. Steps past a sequence's end change nothing."""
    g, step = projected.builder, getattr(cell, cell.node.op_type.lower())
    scanned = [projected]
    if lengths is not None:
        scanned.append((idioms.arange(size_of(projected, 0))[:, None] < lengths)[:, :, None])

    def body(*arguments: Value) -> list[Value]:
        before, (current, *live) = arguments[: len(state)], arguments[len(state) :]
        after = step(current, *before)
        if not live:
            return [*after, after[0]]
        return [
            *(g.Where(live[0], new, old) for new, old in zip(after, before, strict=True)),
            idioms.masked(after[0], live[0]),
        ]

    attributes = {
        "body": body,
        "num_scan_inputs": len(scanned),
        "scan_input_directions": [int(reverse)] * len(scanned),
        "scan_output_directions": [int(reverse)],
    }
    *final, history = g.node("Scan", [*state, *scanned], attributes, len(state) + 1).outputs
    return [history, *(final if lengths is None else (idioms.masked(each, lengths[:, None] > 0) for each in final))]


@expansion("RNN")
@expansion("GRU")
@expansion("LSTM")
def recurrent(node: Node) -> list[Value]:
    g = node.builder
    x, weights, recurrence, bias, lengths, *initial, peepholes = (
        idioms.with_rank(widen(node.optional(index)), rank) for index, rank in enumerate((3, 3, 3, 2, 1, 3, 3, 2))
    )
    initial = initial[: 2 if node.op_type == "LSTM" else 1]
    batch_first = node.attribute("layout")
    if batch_first:
        x, *initial = (None if value is None else value.transpose(1, 0, 2) for value in (x, *initial))
    lengths = None if lengths is None else lengths.astype(dtypes.INT64)
    reversals = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[node.attribute("direction")]
    activations, runs = _activations(node, len(reversals)), []
    for index, reverse in enumerate(reversals):
        biases: list[Any] = [None, None] if bias is None else _split(bias[index], 2)
        functions = [next(activations) for _ in _DEFAULT_ACTIVATIONS[node.op_type]]
        cell = _Cell(node, functions, recurrence[index], biases[1], None if peepholes is None else peepholes[index])
        projected = x @ weights[index].transpose(1, 0)
        zeros = idioms.full(g.vector(size_of(x, 1), size_of(recurrence, 2)), 0, x)
        state = [zeros if value is None else idioms.reshape_like(value[index], zeros) for value in initial]
        runs.append(_run(cell, projected if bias is None else projected + biases[0], state, lengths, reverse))
    history, *final = (
        g.Concat(*(each[..., None, :, :] for each in parts), axis=-3) for parts in zip(*runs, strict=True)
    )
    if batch_first:
        history, final = history.transpose(2, 0, 1, 3), [each.transpose(1, 0, 2) for each in final]
    return [each.astype(node.input(0)) for each in (history, *final)]
