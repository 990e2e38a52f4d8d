"""Traces the bodies of control flow, and infers what If, Loop and Scan give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import onnx

from ort_ops.ir import contents, dims, dtypes, type_protos
from ort_ops.ir.value import Body, Node, Value

if TYPE_CHECKING:
    from ort_ops.ir.graph import Graph

# A body before it is traced: a function from the body's inputs to its outputs.
Tracer = Callable[..., Sequence[Value]]


def _trace(node: Node, tracer: Tracer, inputs: list[Value]) -> Body:
    with node.builder.scope() as nodes:
        outputs = list(tracer(*inputs))
    return Body(inputs, nodes, outputs)


def _describe_either(result: Value, a: Value, b: Value) -> None:
    result.dtype = a.dtype or b.dtype
    result.shape = dims.either(a.shape, b.shape)
    container = a.container or b.container
    result.container = (
        container if a.container == b.container or not container else type_protos.without_shape(container)
    )


def _if(node: Node, tracers: Mapping[str, Tracer]) -> None:
    then, otherwise = (_trace(node, tracers[name], []) for name in ("then_branch", "else_branch"))
    node.bodies = {"then_branch": then, "else_branch": otherwise}
    if (condition := constant_condition(node)) is not None:
        then = otherwise = then if condition else otherwise
    for output, a, b in zip(node.outputs, then.outputs, otherwise.outputs, strict=True):
        _describe_either(output, a, b)


def constant_condition(node: Node) -> bool | None:
    """The branch that an If always takes, if that is known."""
    condition = node.input(0)
    return None if contents.integers(condition) is None or condition.known is None else bool(condition.known.item())


def _trace_loop_body(node: Node, tracer: Tracer) -> Body:
    """Trace until the carried values' shapes hold in every iteration."""
    g = node.builder
    carried = [node.input(index).like() for index in range(2, len(node.inputs))]
    varying: set[tuple[int, int]] = set()
    for value in carried:
        value.container = value.container and type_protos.without_shape(value.container)
    while True:
        body = _trace(node, tracer, [Value(g, dtypes.INT64, ()), Value(g, dtypes.BOOL, ()), *carried])
        settled = True
        for index, (before, after) in enumerate(zip(carried, body.outputs[1:], strict=False)):
            if before.shape is None:
                continue
            if after.shape is None or after.rank != before.rank:
                before.shape, settled = None, False
                continue
            for axis, (old, new) in enumerate(zip(before.shape, after.shape, strict=True)):
                if old != new and (index, axis) not in varying:
                    varying.add((index, axis))
                    before.shape, settled = (*before.shape[:axis], dims.fresh(), *before.shape[axis + 1 :]), False
        if settled:
            return body


def _loop(node: Node, tracers: Mapping[str, Tracer]) -> None:
    body = node.bodies["body"] = _trace_loop_body(node, tracers["body"])
    count, trips = len(node.inputs) - 2, dims.fresh()
    for index, (output, last) in enumerate(zip(node.outputs, body.outputs[1:], strict=False)):
        if index < count:
            _describe_either(output, node.input(index + 2), body.inputs[index + 2])
            output.container = last.container and type_protos.without_shape(last.container)
        else:
            # After no iteration at all, ONNX Runtime gives 0 for each size that is not constant.
            sizes = [size if isinstance(size, int) else dims.fresh() for size in last.shape or ()]
            output.dtype, output.shape = last.dtype, None if last.shape is None else (trips, *sizes)


def _scan(node: Node, tracers: Mapping[str, Tracer]) -> None:
    scanned = node.attribute("num_scan_inputs")
    count = len(node.inputs) - scanned
    inputs = [node.input(index).like() for index in range(len(node.inputs))]
    length: dims.Dim = dims.fresh()
    for value, axis in zip(inputs[count:], node.attribute("scan_input_axes") or [0] * scanned, strict=True):
        if value.shape is not None:
            sizes = list(value.shape)
            length, value.shape = sizes.pop(axis), tuple(sizes)
    body = node.bodies["body"] = _trace(node, tracers["body"], inputs)
    axes = node.attribute("scan_output_axes") or [0] * (len(node.outputs) - count)
    for index, (output, last) in enumerate(zip(node.outputs, body.outputs, strict=True)):
        output.dtype = last.dtype
        if index < count:
            output.shape = node.input(index).shape
        elif last.shape is not None:
            axis = axes[index - count] % (len(last.shape) + 1)
            output.shape = (*last.shape[:axis], length, *last.shape[axis:])


def _sequence_map(node: Node, tracers: Mapping[str, Tracer]) -> None:
    inputs = [node.input(index).like() for index in range(len(node.inputs))]
    for value in inputs:
        if (container := value.container) is not None:
            value.container = None
            type_protos.read(container.sequence_type.elem_type, value)
    body = node.bodies["body"] = _trace(node, tracers["body"], inputs)
    for output, element in zip(node.outputs, body.outputs, strict=True):
        type_protos.read(onnx.helper.make_sequence_type_proto(type_protos.write(element)), output)


TRACED = {"If": _if, "Loop": _loop, "Scan": _scan, "SequenceMap": _sequence_map}


def inline(
    body: Body, inputs: Sequence[Value], replaced: Mapping[Any, Any] | None = None, g: Graph | None = None
) -> list[Value]:
    """Add a copy of the body's nodes to the current scope, or to `g`'s. `replaced` stands in for captured values."""
    copies: dict[Any, Any] = {**(replaced or {}), **dict(zip(body.inputs, inputs, strict=True))}
    for node in body.nodes:
        twin = copied(g or node.builder, node, [copies.get(value, value) for value in node.inputs], copies)
        copies.update(zip(node.outputs, twin.outputs, strict=True))
    return [copies.get(value, value) for value in body.outputs]


def copied(
    g: Graph,
    node: Node,
    inputs: Sequence[Value | None],
    stand_ins: Mapping[Any, Any],
    changes: Mapping[str, Any] | None = None,
) -> Node:
    """The node again in `g`, with changes to its attributes. `stand_ins` serve whatever else it reads."""

    def tracer(inner: Body) -> Tracer:
        outer = {value: stand_ins[value] for value in inner.captured if value in stand_ins}
        return lambda *arguments: inline(inner, arguments, outer, g)

    attributes = {**node.attributes, **{name: tracer(inner) for name, inner in node.bodies.items()}, **(changes or {})}
    if node.aliased:
        results = [stand_ins.get(value, value) for value in node.aliased]
        twin = g.alias(node.op_type, node.domain, list(inputs), attributes, node.name, results)
    else:
        twin = g.node(
            node.op_type, inputs, attributes, len(node.outputs), domain=node.domain, name=node.name, strict=False
        )
    twin.blank, twin.is_imported, twin.metadata = node.blank, node.is_imported, node.metadata
    for old, new in zip(node.outputs, twin.outputs, strict=True):
        fill_gaps(new, old)
    return twin


def fill_gaps(value: Value, hint: Value) -> None:
    """Take the type and rank from a hint where inference found none. Its sizes may be stale."""
    if value.dtype is None and value.container is None:
        value.dtype, value.container = hint.dtype, hint.container
    if value.shape is None and value.container is None and hint.shape is not None:
        value.shape = dims.unknown(len(hint.shape))
