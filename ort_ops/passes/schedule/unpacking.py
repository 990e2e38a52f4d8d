"""Keeps quantised weights quantised: each product unpacks its matrix just before it runs, and lets go of it."""

from dataclasses import replace

from ort_ops.ir import Graph, Node, Value, eliminate_dead_code, origin
from ort_ops.ir.value import content_reads

_UNPACKERS = ("Dequantise", "DequantizeLinear")


def unpack_for_each_use(g: Graph) -> None:
    """Like `recompute`, this saves memory only where the nodes run in their order and equal ones are not merged."""
    makers: dict[Value | None, Node] = {}  # of the unpacked matrices, and of their casts
    frozen: set[Value | None] = {None, *g.initializers}
    for node in g.nodes:
        if not node.traits.is_pure or not frozen.issuperset(node.reads):
            continue
        frozen.update(node.outputs)
        if node.op_type in _UNPACKERS or (node.is_a("Cast") and origin(node.input(0)) in makers):
            makers[node.output] = node

    def fresh(value: Value | None) -> Value | None:
        if value is None or (maker := makers.get(origin(value))) is None:
            return value
        twin = replace(maker, inputs=list(map(fresh, maker.inputs)), outputs=[value.like()])
        return g.append(twin).output

    if makers:
        nodes, g.nodes = g.nodes, []
        for node in nodes:
            if frozen.isdisjoint(node.outputs) and content_reads(node):
                with node.relinked():
                    node.inputs = list(map(fresh, node.inputs))
            g.nodes.append(node)
        eliminate_dead_code(g)
