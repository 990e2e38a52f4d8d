"""The pass: replaces all nodes that can be fused with Region nodes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from ort_ops.ir import Graph, Node, Value, eliminate_dead_code
from ort_ops.ir.exact_shapes import shape_of
from ort_ops.ir.table import GENERATED
from ort_ops.passes.specialise.size_inputs import size_input
from ort_ops.regions import elements
from ort_ops.regions.grouping import Grouping, Region
from ort_ops.regions.lowering import Lowering
from ort_ops.regions.nests import Nest
from ort_ops.regions.storage import Storage
from ort_ops.regions.terms import Buffer


@dataclass(frozen=True)
class Abilities:
    """What a device's kernels can do."""

    has_stages: bool
    most_parts: int  # of a Concat
    gathers_by_data: bool  # where not, ONNX Runtime's own kernel reports a bad index
    split: Callable[[Nest], Sequence[Nest]] = lambda nest: [nest]


@dataclass
class Fused:
    regions: dict[Node, Region] = field(default_factory=dict)
    members: dict[Node, list[Node]] = field(default_factory=dict)  # the nodes that each stands for


def fuse_regions(
    g: Graph, abilities: Abilities, varying: Collection[Value | None], settled: Collection[Value], narrows: bool
) -> Fused:
    """`varying` values depend on data. See Storage for the others."""

    def is_fused(node: Node) -> bool:
        if node.is_a("Gather") and node.input(1) in varying and not abilities.gathers_by_data:
            return False
        return len(node.inputs) <= max(abilities.most_parts, 5 * node.is_a("Slice")) and elements.can_be_fused(node)

    storage = Storage.plan(g, set(filter(is_fused, g.nodes)), narrows, settled)
    lowering, grouping, made_for = Lowering(storage), Grouping(abilities.has_stages), {}
    for node in g.nodes:
        if node not in storage.fused:
            grouping.add_node(node, node.reads)
            continue
        node.unlink()
        for value in filter(storage.types.__contains__, node.outputs):
            found = lowering.nest(node, value)
            if isinstance(found, Nest):
                for nest in abilities.split(found):
                    grouping.add_nest(nest)
                    made_for[nest] = node
            if value in storage.shared:
                _share(g, grouping, value, found.buffer if isinstance(found, Nest) else found)
    for value in storage.shared:
        value.dtype = storage.types[value]
    return _rebuild(g, grouping, lambda nests: _members(storage, [made_for[nest] for nest in nests]))


def _share(g: Graph, grouping: Grouping, value: Value, buffer: Buffer) -> None:
    """Make the buffer's bytes this value of the graph."""
    if buffer.value is None or buffer.value is value:
        buffer.value = value
        return grouping.note_value(value, buffer)
    view = Node(g, "Reshape", "", [buffer.value, size_input(g, shape_of(value))], {}, outputs=[value])
    view.layer = value.producer.layer if value.producer else ""
    grouping.add_node(view, [buffer])


def _members(storage: Storage, last: Sequence[Node]) -> list[Node]:
    found, pending = dict.fromkeys(last), list(last)
    while pending:
        for value in elements.operands(pending.pop()):
            if (node := value.producer) in storage.fused and value not in storage.types and node not in found:
                found[node] = None
                pending.append(node)
    return list(found)


def _rebuild(g: Graph, grouping: Grouping, members: Callable[[Sequence[Nest]], list[Node]]) -> Fused:
    groups, fused = list(grouping.in_order()), Fused()
    wanted = {nest.buffer for group in groups for nest in group.nests if nest.buffer.value is not None}
    regions = {}
    for group in reversed(groups):
        if group.node is None and (region := group.region(wanted)).writes:
            regions[group] = region, members(group.nests)
            wanted.update(region.inputs)

    def value_of(buffer: Buffer) -> Value:
        if buffer.value is None:
            buffer.value = Value(g, buffer.dtype, (buffer.size,))
        return buffer.value

    g.nodes, g.opsets[GENERATED] = [], 1
    for group in groups:
        if group.node is not None:
            g.append(group.node)
        elif group in regions:
            region, covered = regions[group]
            outputs = [value_of(write.buffer) for write in region.writes]
            node = g.append(
                Node(
                    g, "Region", GENERATED, [*map(value_of, region.inputs)], {}, outputs=outputs, layer=covered[0].layer
                )
            )
            fused.regions[node], fused.members[node] = region, covered
    eliminate_dead_code(g)
    for dead in fused.regions.keys() - set(g.nodes):
        del fused.regions[dead]
    return fused
