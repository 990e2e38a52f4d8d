"""Runs a graph on many rows at once, as JAX's vmap does.

A value that differs between the rows has two forms. *Apart*, the rows are a new first axis. *Merged*, they are the
outer part of the old first axis; where that was 1, this is the graph that an exporter would have written for any batch.
"""

from collections.abc import Sequence
from typing import Any

from ort_ops.errors import ModelError
from ort_ops.ir import Kind, Node, Value, contents
from ort_ops.ir.idioms import shape_of, size_of
from ort_ops.passes.adapt import row_rules
from ort_ops.passes.adapt.replay import Replay
from ort_ops.passes.program import Program

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ALONG_ROWS = ("MatMulNBits", "Normalizer", "Imputer", "Binarizer", "ArrayFeatureExtractor")  # of a matrix


class Rows(Replay):
    count: Value  # of the rows, as a vector

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._merged: dict[Value | None, Value] = {}
        self._apart: dict[Value | None, Value] = {}

    def varies(self, old: Value | None) -> bool:
        return old in self._merged or old in self._apart

    def define(self, olds: Sequence[Value], news: Sequence[Value], is_apart: bool) -> None:
        for old, new in zip(olds, news, strict=True):
            if old.shape is None or old.container is not None:
                raise ModelError(f"the rank of {old.name or old.producer!r} is unknown")
            (self._apart if is_apart else self._merged)[old] = new

    def merged(self, old: Any) -> Any:
        if old in self._apart and old not in self._merged:
            x = self._apart[old]
            self._merged[old] = x.reshape(self.count * size_of(x, 1), shape_of(x, 2)) if old.shape else x
        return self._merged[old] if self.varies(old) else self.twins[old]

    def apart(self, old: Any) -> Any:
        if old in self._merged and old not in self._apart:
            x, first = self._merged[old], old.shape and old.shape[0]
            first = first if isinstance(first, int) else size_of(x, 0) / self.count
            self._apart[old] = x.reshape(self.count, first, shape_of(x, 1)) if old.shape else x
        return self._apart[old] if self.varies(old) else self.twins[old]

    def one_row(self, old: Any) -> Any:
        """For its shape."""
        return self.apart(old)[0] if self.varies(old) else self.twins[old]

    def spread(self, old: Any) -> Any:
        """Apart, even if all rows have the same."""
        x = self.apart(old)
        return x if old is None or self.varies(old) else self.g.Expand(x[None], self.g.vector(self.count, shape_of(x)))

    def aligned(self, old: Any, rank: int) -> Any:
        """Apart, and ready to broadcast against rows of this rank."""
        missing = list(range(1, 1 + rank - old.rank)) if self.varies(old) else []
        return self.g.Unsqueeze(self.apart(old), missing) if missing else self.apart(old)

    def add(self, node: Node) -> None:
        self.g.layer = node.layer
        if not any(map(self.varies, node.reads)) or node.traits.kind is Kind.SIZE:
            known = contents.integers(node.output) if node.traits.kind is Kind.SIZE else None
            same = (
                self.copy(node, [*map(self.one_row, node.reads)])
                if known is None
                else [self.g.constant(known, "int64")]
            )
            self.twins.update(zip(node.outputs, same, strict=True))
        elif node.is_a(*_RESHAPES) and not self.varies(node.optional(1)):
            self._reshape(node)
        elif self._keeps_rows(node):
            self.define(node.outputs, self.copy(node, [*map(self.merged, node.reads)]), is_apart=False)
        else:
            rule = row_rules.find(node)
            is_set_by_row = any(self.varies(node.optional(index)) for index in node.traits.sizing)
            found = rule(self, node) if rule and not is_set_by_row and node.output.shape is not None else None
            self.define(node.outputs, self._row_by_row(node) if found is None else found, is_apart=True)

    def _reshape(self, node: Node) -> None:
        x, sizes = node.input(0), node.output.shape or ()
        if node.output.shape is not None and all(isinstance(size, int) for size in sizes):
            shape = self.g.vector(sizes)
        else:
            shape = shape_of(self.copy(node, [*map(self.one_row, node.reads)])[0])
        is_merged = sizes[:1] == (1,)
        either = self._merged[x] if x in self._merged else self._apart[x]
        self.define(node.outputs, [either.reshape(self.count, shape[1:] if is_merged else shape)], not is_merged)

    def _keeps_rows(self, node: Node) -> bool:
        """Whether the node is right as it stands, on merged inputs."""
        x, y, kind = node.input(0), node.output, node.traits.kind
        if node.bodies or y.shape is None:
            return False
        if kind in (Kind.ELEMENTWISE, Kind.CAST) or node.aliased or node.is_a("Identity"):
            return all(self._broadcasts_along(value, y) for value in node.reads if value is not None)
        if not y.shape or not x.shape:
            return False
        if node.is_a("MatMul"):
            is_stack = min(x.rank or 0, node.input(1).rank or 0) > 2
            if is_stack or self.varies(node.input(1)):
                return is_stack and all(self._broadcasts_along(value, y) for value in node.reads if value is not None)
            return len(x.shape) > 1
        if node.is_a("Concat"):
            return all(map(self.varies, node.inputs)) and node.attribute("axis") % len(x.shape) > 0
        if node.is_a("Gather") and not self.varies(x):
            return node.attribute("axis") % len(x.shape) == 0 and bool(node.input(1).shape)
        if not self.varies(x) or any(map(self.varies, node.inputs[1:])):
            return False
        if node.is_a("Gemm"):
            return not node.attribute("transA") and (
                node.optional(2) is None or self._broadcasts_along(node.input(2), y)
            )
        if node.op_type in _ALONG_ROWS or node.traits.is_batched:
            return len(x.shape) > 1 and not any(output.uses for output in node.outputs[1:])
        touched = row_rules.touched_axes(node)
        return touched is not None and 0 not in touched

    def _broadcasts_along(self, operand: Value, result: Value) -> bool:
        assert result.shape is not None
        if self.varies(operand):
            return operand.rank == result.rank and (operand.shape or ())[:1] == result.shape[:1]
        if operand.shape is None:
            return False
        return not operand.shape or len(operand.shape) < len(result.shape) or operand.shape[0] == 1

    def _row_by_row(self, node: Node) -> list[Value]:
        """Right for any node, and slow."""
        if not node.traits.is_pure and not node.bodies and not all(isinstance(n, int) for n in node.output.shape or ()):
            raise ModelError(f"the size of what {node} gives may differ from row to row")
        varying = [value for value in dict.fromkeys(node.reads) if self.varies(value)]

        def body(*rows: Value) -> list[Value]:
            own = dict(zip(varying, rows, strict=True))
            return self.copy(node, [own[value] if value in own else self.twins[value] for value in node.reads])

        attributes = {"body": body, "num_scan_inputs": len(varying)}
        return self.g.node("Scan", [*map(self.apart, varying)], attributes, len(node.outputs), name=node.name).outputs
