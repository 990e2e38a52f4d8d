"""If, Loop and Scan. The backward pass runs each body again, from its saved inputs."""

from collections.abc import Sequence
from typing import Any

from ort_ops.autodiff.containers import repeat, zero_gradient
from ort_ops.autodiff.engine import add_all, dependents, through
from ort_ops.errors import GradientError
from ort_ops.ir import Body, Gradients, Node, Value, contents, control, rule

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def refuse_randomness(body: Body) -> None:
    for node in body.nodes:
        is_live = node.op_type == "Dropout" and node.optional(2) is not None
        if node.op_type in _RANDOM or (is_live and contents.integers(node.optional(2)) is not False):
            raise GradientError(f"{node} in its body would draw other numbers when run again; draw them outside")
        for inner in node.bodies.values():
            refuse_randomness(inner)


def body_gradients(
    node: Node, body: Body, arguments: Sequence[Value], wanted: Sequence[bool], gradients: Sequence[Value | None]
) -> list[Value]:
    """Through one run of a body: the gradients of the wanted arguments, then of the node's wanted captures."""
    refuse_randomness(body)
    captured = node.captured
    operands, all_wanted = [*arguments, *captured], [*wanted, *node.wanted[len(node.inputs) :]]

    def run(*copies: Value) -> list[Value]:
        return control.inline(
            body, copies[: len(arguments)], dict(zip(captured, copies[len(arguments) :], strict=True))
        )

    found = through(run, operands, gradients, all_wanted)
    return [
        zero_gradient(operand) if gradient is None else gradient
        for operand, gradient, want in zip(operands, found, all_wanted, strict=True)
        if want
    ]


def _wanted_captures(node: Node) -> list[Value]:
    return _select(node.captured, node.wanted[len(node.inputs) :])


def _select(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [item for item, keep in zip(items, chosen, strict=True) if keep]


def _place(items: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    """Undo `_select`, with None in the gaps."""
    remaining = iter(items)
    return [next(remaining) if keep else None for keep in chosen]


@rule("If")
def if_(node: Node, *gradients: Value | None) -> Gradients:
    branches = {
        name: lambda body=body: body_gradients(node, body, [], [], gradients) for name, body in node.bodies.items()
    }
    if (condition := control.constant_condition(node)) is not None:
        return _place(branches["then_branch" if condition else "else_branch"](), node.wanted)
    return _place(node.builder.node("If", node.inputs, branches, sum(node.wanted)).outputs, node.wanted)


class _Iteration:
    """What Loop and Scan share: state that is carried forward, and gradients that are carried back."""

    def __init__(self, node: Node, gradients: Sequence[Value | None], count: int, first: int) -> None:
        """The state is `count` inputs from `first` on, at the same positions among the body's inputs."""
        self.node, self.body, self.first = node, node.bodies["body"], first
        self.wanted = list(node.wanted[: len(node.inputs)])
        results = self.body.outputs[first // 2 :][:count]
        while True:  # state that starts as a constant may come to depend on something wanted
            active = dependents(self.body.nodes, [*_select(self.body.inputs, self.wanted), *_wanted_captures(node)])
            reached = [first + index for index, value in enumerate(results) if value in active]
            if all(self.wanted[index] for index in reached):
                break
            for index in reached:
                self.wanted[index] = True
        self.active_state = self.wanted[first : first + count]
        final = _select(list(zip(node.outputs[:count], gradients, strict=False)), self.active_state)
        self.start = [zero_gradient(output) if gradient is None else gradient for output, gradient in final]
        self.start += map(zero_gradient, _wanted_captures(node))

    def step_back(self, arguments: Sequence[Value], carried: Sequence[Value], d_stacked: Sequence[Any]) -> list[Value]:
        """The next carried gradients, then those of any wanted scanned inputs."""
        state_count, argument_count = sum(self.active_state), sum(self.wanted)
        seeds = [*[None] * (self.first // 2), *_place(carried[:state_count], self.active_state), *d_stacked]
        found = body_gradients(self.node, self.body, arguments, self.wanted, seeds)
        totals = [add_all(pair) for pair in zip(carried[state_count:], found[argument_count:], strict=True)]
        return [*found[:state_count], *totals, *found[state_count:argument_count]]

    def result(self, outputs: Sequence[Value]) -> Gradients:
        state_count, carried_count = sum(self.active_state), len(self.start)
        by_input = _place([*outputs[:state_count], *outputs[carried_count:]], self.wanted)
        return [*by_input, *_place(outputs[state_count:carried_count], self.node.wanted[len(self.node.inputs) :])]


@rule("Loop")
def loop(node: Node, *gradients: Value | None) -> Gradients:
    g, initial = node.builder, [node.input(index) for index in range(2, len(node.inputs))]
    count = len(initial)
    iteration = _Iteration(node, gradients, count, first=2)
    body = iteration.body
    # State of one shape is stacked. Other state is computed again from the start, if it is read at all.
    stackable = [
        value.shape is not None and value.shape == formal.shape
        for value, formal in zip(initial, body.inputs[2:], strict=True)
    ]

    def saving(index: Value, going: Value, trips: Value, *state: Value) -> list[Value]:
        goes_on, *results = control.inline(body, [index, going, *state])
        return [goes_on, trips + 1, *results[:count], *_select(state, stackable)]

    inputs = [*node.inputs[:2], 0, *initial]
    trips, *rest = g.node("Loop", inputs, {"body": saving}, 1 + count + sum(stackable)).outputs
    saved = _place(rest[count:], stackable)

    def forward(index: Value, *state: Value) -> list[Value]:
        return control.inline(body, [index, g.constant(True), *state])[1 : 1 + count]

    def back(step: Value, *carried: Value) -> list[Value]:
        index = trips - 1 - step
        again = initial if all(stackable) else repeat(index, forward, initial)
        state = [
            value if stack is None else _same_shape(stack[index], value)
            for stack, value in zip(saved, again, strict=True)
        ]
        d_stacked = [None if gradient is None else gradient[index] for gradient in gradients[count:]]
        return iteration.step_back([index, g.constant(True), *state], carried, d_stacked)

    return iteration.result(repeat(trips, back, iteration.start)) if iteration.start else [None] * len(node.wanted)


def _same_shape(value: Value, like: Value) -> Value:
    value.shape = like.shape
    return value


@rule("Scan")
def scan(node: Node, *gradients: Value | None) -> Gradients:
    g, scanned = node.builder, node.attribute("num_scan_inputs")
    count = len(node.inputs) - scanned
    iteration = _Iteration(node, gradients, count, first=0)
    stacked = len(node.outputs) - count
    in_axes, in_directions = (node.attribute(f"scan_input_{name}") or [0] * scanned for name in ("axes", "directions"))
    out_axes, out_directions = (
        node.attribute(f"scan_output_{name}") or [0] * stacked for name in ("axes", "directions")
    )

    def saving(*arguments: Value) -> list[Value]:
        return [*control.inline(iteration.body, arguments)[:count], *arguments[:count]]

    reading = {"num_scan_inputs": scanned, "scan_input_axes": in_axes, "scan_input_directions": in_directions}
    saved = g.node("Scan", node.inputs, {**reading, "body": saving}, 2 * count).outputs[count:] if count else []
    present = [gradient is not None for gradient in gradients[count:]]
    carried_count, wanted_scans = len(iteration.start), iteration.wanted[count:]

    def back(*arguments: Value) -> list[Value]:
        carried, slices = arguments[:carried_count], arguments[carried_count:]
        return iteration.step_back(slices[: count + scanned], carried, _place(slices[count + scanned :], present))

    directions = [*[0] * count, *in_directions, *_select(out_directions, present)]
    attributes = {
        "body": back,
        "num_scan_inputs": len(directions),
        "scan_input_axes": [*[0] * count, *in_axes, *_select(out_axes, present)],
        "scan_input_directions": [1 - direction for direction in directions],
        "scan_output_axes": _select(in_axes, wanted_scans) or None,
        "scan_output_directions": [1 - direction for direction in _select(in_directions, wanted_scans)] or None,
    }
    inputs = [*iteration.start, *saved, *node.inputs[count:], *_select(gradients[count:], present)]
    return iteration.result(g.node("Scan", inputs, attributes, carried_count + sum(wanted_scans)).outputs)
