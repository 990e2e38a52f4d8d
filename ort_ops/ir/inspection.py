"""Runs a list of passes, and on request checks or prints the graph after each."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from typing import TypeVar

from ort_ops import collector
from ort_ops.errors import InputError
from ort_ops.ir import dims, dtypes
from ort_ops.ir.graph import Graph
from ort_ops.ir.value import Node, Value

_T = TypeVar("_T")


@collector.paused()
def run_passes(passes: Mapping[str, Callable[[_T], object]], subject: _T, g: Graph) -> None:
    """ORT_OPS_PRINT_AFTER lists passes, or is "all". ORT_OPS_VERIFY=1 runs the verifier."""
    printed = os.environ.get("ORT_OPS_PRINT_AFTER", "").split(",")
    for name, run in passes.items():
        g.layer = f"({name})"
        run(subject)
        if name in printed or printed == ["all"]:
            print(f"# after {name}", *listing(g), sep="\n", file=sys.stderr)
        if os.environ.get("ORT_OPS_VERIFY") == "1" and (fault := next(faults(g), None)):
            raise AssertionError(f"After the pass {name!r}: {fault}")


def faults(g: Graph) -> Iterator[str]:
    """The verifier: yields each way in which the graph is not well formed."""
    defined: set[Value | None] = {None, *g.inputs.values(), *g.initializers}
    yield from _faults_of(g.nodes, defined)
    yield from (f"nothing makes the root {root}" for root in g.roots - defined)
    readers = defaultdict(set)
    for node in g.nodes:
        for value in node.reads:
            readers[value].add(node)
    yield from (f"the uses of {v} are stale" for v in defined if v is not None and v.uses.keys() != readers[v])


def _faults_of(nodes: Sequence[Node], defined: set[Value | None]) -> Iterator[str]:
    for node in nodes:
        yield from (f"{node} reads {value} before it is made" for value in node.reads if value not in defined)
        for body in node.bodies.values():
            yield from _faults_of(body.nodes, {None, *body.inputs, *body.captured})
        for output in node.outputs:
            if output in defined or output.producer is not node:
                yield f"{node} is not the one producer of {output}"
            defined.add(output)
        if node.is_a("Identity"):
            source, output = node.input(0), node.output
            if len({source.dtype, output.dtype} - {None}) > 1 or dims.shapes_differ(source.shape, output.shape):
                yield f"{source} stands in for {output}"
        elif node.operator is not None:
            try:
                node.operator.validate(node)
            except InputError as error:
                yield str(error)


def listing(g: Graph) -> Iterator[str]:
    """The graph as text, a line for each node. Small constants stand where they are read."""
    numbers = count()
    labels: dict[Value, str] = defaultdict(lambda: f"%{next(numbers)}")

    def read(value: Value | None) -> str:
        if value is not None and value.known is not None and value.producer and value.producer.is_a("Constant"):
            return str(value.known.tolist())
        return "-" if value is None else repr(value.name) if value.name else labels[value]

    def made(values: Sequence[Value]) -> str:
        return ", ".join(f"{read(value)}: {dtypes.show(value.dtype)}{dims.show(value.shape)}" for value in values)

    def lines(nodes: Sequence[Node], indent: str) -> Iterator[str]:
        for node in (node for node in nodes if not node.is_a("Constant") or node.output.known is None):
            attributes = (f"{name}={node.attribute(name)!r:.60}" for name in node.attributes)
            yield f"{indent}{made(node.outputs)} = {node.op_type}({', '.join([*map(read, node.inputs), *attributes])})"
            for name, body in node.bodies.items():
                yield f"{indent}  {name}({made(body.inputs)}):"
                yield from lines(body.nodes, indent + "    ")
                yield f"{indent}    return {', '.join(map(read, body.outputs))}"

    yield from (f"input {made([value])}" for value in g.inputs.values())
    yield from lines(g.nodes, "")
