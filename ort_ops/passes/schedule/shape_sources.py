"""Reads each run-time size once, from the first tensor that has it.

So no tensor is computed, or kept in memory, only because something further down wants its shape.
"""

from collections.abc import Iterable, Sequence

from ort_ops.ir import Graph, dtypes, eliminate_dead_code, idioms, rewrite
from ort_ops.ir.dims import Dim, Symbol
from ort_ops.ir.value import Node, Value, content_reads


def read_for_content(nodes: Sequence[Node], outputs: Iterable[Value]) -> set[Value | None]:
    """The outputs, and every value whose content they depend on."""
    needed: set[Value | None] = set(outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(content_reads(node))
    return needed


class _Sizes:
    def __init__(self, g: Graph) -> None:
        self._builder = g
        self._sources: dict[Symbol, tuple[Value, int]] = {}
        self._built: dict[tuple[Dim, ...], Value] = {}

    def note(self, value: Value) -> None:
        for axis, size in enumerate(value.shape or ()) if value.container is None else ():
            if isinstance(size, Symbol):
                self._sources.setdefault(size, (value, axis))

    def has(self, size: object) -> bool:
        return isinstance(size, int) or (isinstance(size, Symbol) and size in self._sources)

    def vector(self, sizes: tuple[Dim, ...]) -> Value:
        if sizes not in self._built:
            if len(sizes) == 1 and isinstance(sizes[0], Symbol):
                self._built[sizes] = idioms.size_of(*self._sources[sizes[0]])
            else:
                parts = (self.vector((size,)) if isinstance(size, Symbol) else size for size in sizes)
                self._built[sizes] = self._builder.vector(*parts)
        return self._built[sizes]


def read_shapes_early(g: Graph) -> None:
    """Rebuild the shape arithmetic whose results are known in terms of other tensors' sizes."""
    eliminate_dead_code(g)
    computed, sizes = read_for_content(g.nodes, g.roots), _Sizes(g)
    for value in g.inputs.values():
        sizes.note(value)

    def replace(node: Node) -> Sequence[Value] | None:
        known = node.output.known
        is_shape = node.op_type != "Constant" and node.output.dtype == dtypes.INT64 and len(node.outputs) == 1
        if is_shape and known is not None and known.ndim <= 1 and all(map(sizes.has, known.flat)):
            return [sizes.vector(tuple(known.flat)).reshape(*known.shape)]
        if node.is_a("CastLike") and node.output.dtype is not None:
            return [node.input(0).astype(node.output.dtype)]
        for output in node.outputs:
            if output in computed:
                sizes.note(output)
        return None

    rewrite(g, replace)
