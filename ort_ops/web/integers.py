"""Computes integer tensors in int32, as WebGPU must, wherever their entries are sure to fit.

Sizes stay int64: ONNX wants them so, and ONNX Runtime works them out on the CPU in any case. So does a model's own
arithmetic on integer tensors, such as a hash, which might overflow.
"""

from collections.abc import Mapping

import numpy as np

from ort_ops.ir import Graph, Kind, Node, Results, Value, contents, dtypes, idioms, made_by, origin, rewrite, schemas

INT32 = dtypes.DataType.INT32
_LIMITS = np.iinfo(np.int32)
_GIVE_POSITIONS = ("ArgMax", "ArgMin", "MaxPool", "NonZero", "TopK")
_MAY_GROW = ("Add", "Sub", "Mul", "CumSum", "ReduceSum")
# ONNX Runtime has these for int32 on the CPU too.
_NARROWED = (
    *_MAY_GROW,
    *"""Abs Cast Clip Concat Div Equal Expand Flatten Gather GatherElements Greater GreaterOrEqual Less LessOrEqual Max
    Min Neg Pad Range ReduceMax ReduceMin Reshape ScatterElements Slice Split Squeeze Tile Transpose Unsqueeze
    Where""".split(),
)


def is_small(value: Value) -> bool:
    return contents.entries(value) is not None


class _Narrowing:
    def __init__(self, g: Graph) -> None:
        self._g = g
        self._sizes: set[Value] = set()  # small, and made from shapes and constants alone

    def _is_size(self, value: Value) -> bool:
        value = origin(value)
        return value in self._sizes or (value.known is not None and all(x is not None for x in value.known.flat))

    def _fits(self, value: Value) -> bool:
        value = origin(value)
        node, held = value.producer, self._g.initializers.get(value)
        if node is not None and node.is_a("Constant") and "sparse_value" not in node.attributes:
            held = schemas.constant_tensor(node.attributes)
        if held is not None:
            return bool(((held.numpy() >= _LIMITS.min) & (held.numpy() <= _LIMITS.max)).all())
        if self._is_size(value):
            entries = () if value.known is None else value.known.flat
            return all(_LIMITS.min <= entry <= _LIMITS.max for entry in entries if isinstance(entry, int))
        if node is None:
            return False
        if node.is_a("Cast"):
            source = node.input(0).dtype
            is_our_index = source == dtypes.FLOAT and not node.is_imported
            return is_our_index or (source is not None and np.can_cast(source.numpy(), np.int32))
        return node.is_a(*_GIVE_POSITIONS) and (value is not node.output or not node.is_a("TopK"))

    def _positions(self, node: Node) -> list[int]:
        """The int64 inputs that may as well be int32."""
        tied = range(3) if node.is_a("Range") else [2] if node.is_a("Pad") else []
        wide = (index for index, value in enumerate(node.inputs) if value is not None and value.dtype == dtypes.INT64)
        return [index for index in wide if index in tied or index not in node.traits.sizing]

    def __call__(self, node: Node) -> Results:
        given = [value for value in node.inputs if value is not None]
        if node.is_a("Shape") and (cast := made_by(given[0], "Cast")) and given[0].dtype == dtypes.INT64:
            sizes = idioms.shape_of(cast.input(0), node.attribute("start"), node.attribute("end"))
            self._sizes.add(sizes)
            return sizes
        if node.traits.kind is Kind.SIZE or (
            all(map(self._is_size, given))
            and (is_small(node.output) or ((node.output.rank or 0) <= 1 and not node.is_a("Range", "Expand", "Tile")))
        ):
            self._sizes.update(node.outputs)
            return None
        if not node.is_a(*_NARROWED) or (node.is_a(*_MAY_GROW) and node.is_imported):
            return None
        chosen = self._positions(node)
        if not chosen or not all(self._fits(node.input(index)) for index in chosen):
            return None
        inputs = [narrow(node.input(index)) if index in chosen else each for index, each in enumerate(node.inputs)]
        if node.is_a("Cast"):
            return narrow(node.input(0)).astype(node.output)
        twin = self._g.node(node.op_type, inputs, node.attributes, len(node.outputs), name=node.name, strict=False)
        for new, old in zip(twin.outputs, node.outputs, strict=True):
            new.shape = old.shape
        return [new.astype(old) for new, old in zip(twin.outputs, node.outputs, strict=True)]


def narrow(value: Value) -> Value:
    """An int64 value as int32."""
    cast = made_by(value, "Cast")
    if cast is not None and cast.input(0).dtype in (INT32, dtypes.BOOL, dtypes.FLOAT):
        return cast.input(0).astype(INT32)
    return value.builder.node("Cast", [value], {"to": int(INT32)}).output


def use_int32(g: Graph, outputs: Mapping[str, Value], narrowed: frozenset[str]) -> dict[str, Value]:
    """All int64 inputs become int32, and so do the outputs that are named in `narrowed`. Returns the outputs."""
    later, g.nodes = g.nodes, []
    for name, value in list(g.inputs.items()):
        if value.dtype == dtypes.INT64:
            del g.named[name]
            value.name = None
            g.replace_all_uses({value: g.add_input(name, Value(g, INT32, value.shape)).astype(dtypes.INT64)})
    g.nodes += later
    rewrite(g, _Narrowing(g), in_bodies=True)
    found = {name: narrow(x) if name in narrowed and x.dtype == dtypes.INT64 else x for name, x in outputs.items()}
    g.roots = set(found.values())
    return found
