"""The formulas of Recurrence and its gradient, which serve as reference and as decomposition."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_ops.ir import Value, idioms

Step = Callable[..., Sequence[Any]]  # from the states and a slice of each input, to the states and the outputs


class _Arrays:
    tanh, where, arange = np.tanh, staticmethod(np.where), staticmethod(np.arange)

    def sigmoid(self, x: Any) -> Any:
        return 1 / (1 + np.exp(-x))

    def operand(self, x: Any, rank: int) -> Any:
        return x

    def size(self, x: Any, axis: int) -> Any:
        return x.shape[axis]

    def split(self, x: Any, parts: int) -> Any:
        return np.split(x, parts, -1)

    def join(self, *parts: Any) -> Any:
        return np.concatenate(parts, -1)

    def scan(self, step: Step, states: Sequence[Any], inputs: Sequence[Any], outputs: int, backwards: bool) -> Any:
        history: list[Any] = []
        for turn in range(len(inputs[0]))[:: -1 if backwards else 1]:
            results = step(*states, *(each[turn] for each in inputs))
            states, history = results[: len(states)], [*history, results[len(states) :]]
        return [*states, *(np.stack(each[:: -1 if backwards else 1]) for each in zip(*history, strict=True))]


class _Values:
    arange = staticmethod(idioms.arange)

    def tanh(self, x: Value) -> Value:
        return x.builder.Tanh(x)

    def sigmoid(self, x: Value) -> Value:
        return x.builder.Sigmoid(x)

    def where(self, condition: Value, a: Any, b: Any) -> Value:
        return condition.builder.Where(condition, a, b)

    def operand(self, x: Value | None, rank: int) -> Any:
        return idioms.widen(idioms.with_rank(x, rank))

    def size(self, x: Value, axis: int) -> Value:
        return idioms.size_of(x, axis)

    def split(self, x: Value, parts: int) -> Any:
        return x.builder.node("Split", [x], {"axis": -1, "num_outputs": parts}, parts).outputs

    def join(self, *parts: Value) -> Value:
        return parts[0].builder.Concat(*parts, axis=-1)

    def scan(self, step: Step, states: Sequence[Value], inputs: Sequence[Value], outputs: int, backwards: bool) -> Any:
        attributes = {
            "body": step,
            "num_scan_inputs": len(inputs),
            "scan_input_directions": [int(backwards)] * len(inputs),
            "scan_output_directions": [int(backwards)] * outputs,
        }
        return states[0].builder.node("Scan", [*states, *inputs], attributes, len(states) + outputs).outputs


class Formulas:
    """Inside, a history is [steps, directions, batch, width]. `timed` is X or dY."""

    def __init__(self, timed: Any, weights: Any, lengths: Any, gru: int, reverse: int, tf32: int) -> None:
        on: Any = _Values() if isinstance(timed, Value) else _Arrays()
        self.on = on
        self.timed, self.weights, self.is_gru = on.operand(timed, 3), on.operand(weights, 3), gru
        self.steps, self.batch, self.directions = (
            on.size(self.timed, 0),
            on.size(self.timed, 1),
            on.size(self.weights, 0),
        )
        self.hidden, directions, steps = (
            on.size(self.weights, 2),
            on.arange(self.directions),
            on.arange(self.steps)[:, None],
        )
        times = on.where(directions < 1 if reverse else directions > 0, self.steps - 1 - steps, steps)
        self.order = times * self.directions + directions
        self.live = times[:, :, None, None] < (self.steps if lengths is None else on.operand(lengths, 1)[:, None])

    def forward(self, hidden: Any, memory: Any, bias: Any) -> list[Any]:
        on, turned, bias = self.on, self.weights.transpose(0, 2, 1), self.on.operand(bias, 2)[:, None]

        def step(hidden: Any, old: Any, given: Any, live: Any) -> list[Any]:
            if self.is_gru:
                (z, r, n), (more_z, more_r, more_n) = on.split(given, 3), on.split(hidden @ turned, 3)
                first, second, fourth = on.sigmoid(z + more_z), on.sigmoid(r + more_r), more_n + bias
                third = on.tanh(n + second * fourth)
                out = new = (1 - first) * third + first * old
            else:
                *opening, candidate = on.split(given + hidden @ turned, 4)
                (first, second, third), fourth = map(on.sigmoid, opening), on.tanh(candidate)
                new = third * old + first * fourth
                out = second * on.tanh(new)
            states = on.where(live, out, hidden), on.where(live, new, old)
            return [*states, on.where(live, out, 0), hidden, old, on.join(first, second, third, fourth)]

        states, x = [on.operand(each, 3) for each in (hidden, memory)], self._by_step(4 - self.is_gru)
        hidden, memory, y, *saved = on.scan(step, states, [x, self.live], 4, backwards=False)
        return [self._by_time(y, 1), hidden, memory, *(each.transpose(1, 0, 2, 3) for each in saved)]

    def backward(self, d_hidden: Any, d_memory: Any, memories: Any, gates: Any) -> list[Any]:
        on = self.on

        def step(carried: Any, d_later: Any, d_y: Any, live: Any, old: Any, saved: Any) -> list[Any]:
            (first, second, third, fourth), d_out = on.split(saved, 4), carried + d_y
            if self.is_gru:
                d_new = d_out + d_later
                d_third = d_new * (1 - first) * (1 - third * third)
                d_gates = d_new * (old - third) * first * (1 - first), d_third * fourth * second * (1 - second)
                d_x, d_recalled, d_old = on.join(*d_gates, d_third), on.join(*d_gates, d_third * second), d_new * first
            else:
                squashed = on.tanh(third * old + first * fourth)
                d_new = d_later + d_out * second * (1 - squashed * squashed)
                d_gates = d_new * fourth * first * (1 - first), d_out * squashed * second * (1 - second)
                d_x = on.join(*d_gates, d_new * old * third * (1 - third), d_new * first * (1 - fourth * fourth))
                d_recalled, d_old = d_x, d_new * third
            d_x, d_recalled = on.where(live, d_x, 0), on.where(live, d_recalled, 0)
            return [on.where(live, d_recalled @ self.weights, carried), on.where(live, d_old, d_later), d_x, d_recalled]

        states = [on.operand(each, 3) for each in (d_hidden, d_memory)]
        saved = (on.operand(each, 4).transpose(1, 0, 2, 3) for each in (memories, gates))
        d_hidden, d_memory, d_x, d_recalled = on.scan(
            step, states, [self._by_step(1), self.live, *saved], 2, backwards=True
        )
        return [self._by_time(d_x, 4 - self.is_gru), d_recalled.transpose(1, 0, 2, 3), d_hidden, d_memory]

    def _reordered(self, history: Any, width: Any) -> Any:
        """From the order of time to that of the steps, or back."""
        return history.reshape(self.steps * self.directions, self.batch, width)[self.order]

    def _by_step(self, gates: int) -> Any:
        width = self.hidden * gates
        return self._reordered(
            self.timed.reshape(self.steps, self.batch, self.directions, width).transpose(0, 2, 1, 3), width
        )

    def _by_time(self, history: Any, gates: int) -> Any:
        width = self.hidden * gates
        return (
            self._reordered(history, width)
            .transpose(0, 2, 1, 3)
            .reshape(self.steps, self.batch, self.directions * width)
        )
