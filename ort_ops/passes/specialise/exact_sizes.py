"""Infers every shape again, from inputs whose sizes are exact. Only sizes that depend on data stay unknown."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ort_ops.errors import InputError
from ort_ops.ir import Graph, Node, Results, Value, contents, dims, dtypes, eliminate_dead_code, rewrite, sizes
from ort_ops.ir.dims import Dim, Symbol
from ort_ops.ir.exact_shapes import has_shape, is_known_to_miss, shape_of
from ort_ops.ir.sizes import Algebra, Exact, Size
from ort_ops.passes.specialise import host_values
from ort_ops.passes.specialise.host_values import Evaluate

Shapes = Mapping[str, tuple[int, ...]]
_MOST_SWEEPS = 3


@dataclass
class BatchSizes:
    """Stands for all batches that pass the algebra's guards."""

    algebra: Algebra
    shapes: dict[str, tuple[Exact, ...]]

    @staticmethod
    def of(g: Graph, example: Shapes) -> "BatchSizes":
        """A size of 0 or 1 changes what broadcasting does, and so is a constant."""
        algebra, shapes = Algebra(), {}
        for name, shape in example.items():
            stated = g.inputs[name].shape or [None] * len(shape)
            if dims.shapes_differ(g.inputs[name].shape, shape):
                raise InputError(f"{name!r} has another shape than the model states")
            pairs = zip(shape, stated, strict=True)
            shapes[name] = tuple(n if n < 2 or isinstance(dim, int) else algebra.variable(n) for n, dim in pairs)
        return BatchSizes(algebra, shapes)

    def evaluator(self, batch: Shapes) -> Evaluate | None:
        """None if the batch is not one of them."""
        variables = []
        for name, formulas in self.shapes.items():
            if len(batch[name]) != len(formulas):
                return None
            for size, formula in zip(batch[name], formulas, strict=True):
                if isinstance(formula, Size):
                    variables.append(size)
                elif size != formula:
                    return None
        return self.algebra.evaluator(variables)


def infer_exact_sizes(g: Graph, batch: BatchSizes) -> None:
    """Raises InputError if the batch does not fit the graph."""
    for value, tensor in g.initializers.items():
        value.known = g.contents_of(tensor)
    named: dict[Dim, Exact] = {}
    for name, shape in batch.shapes.items():
        for dim, size in zip(g.inputs[name].shape or (), shape, strict=False):
            sizes.same(named.setdefault(dim, size), size)
    for _ in range(_MOST_SWEEPS):  # sizes that turn out to be equal get one formula in the next
        known_equal = len(batch.algebra.equalities)
        for name, shape in batch.shapes.items():
            g.inputs[name].shape = tuple(_settled(batch.algebra.simplest(size)) for size in shape)
        _Sweep({dim: batch.algebra.simplest(size) for dim, size in named.items()}).run(g)
        if len(batch.algebra.equalities) == known_equal:
            break


def _settled(size: Any) -> Any:
    """A formula in a shape is at least 2."""
    if not isinstance(size, Size) or size >= 2:
        return size
    if size.hint < 0:
        raise InputError("A size is negative.")
    return size.hint if size.algebra.decide(int.__eq__, size - size.hint) else size


class _Sweep:
    def __init__(self, named: dict[Dim, Exact]) -> None:
        self._named = named  # what the symbols of the earlier inference have turned out to be

    def run(self, g: Graph) -> None:
        rewrite(g, self._visit)
        eliminate_dead_code(g)

    def _visit(self, node: Node) -> Results:
        g = node.builder
        if node.is_a("Constant"):
            return None
        if node.is_a("If") and (condition := contents.integers(node.input(0))) is not None:
            return self._inlined(node, "then_branch" if np.all(condition) else "else_branch")
        before = [(output.dtype, output.shape) for output in node.outputs]
        if not node.bodies:
            g.infer_again(node)
            if not all(map(has_shape, node.outputs)):
                _measure(node)
        for output, (dtype, shape) in zip(node.outputs, before, strict=True):
            output.dtype, output.shape = output.dtype or dtype, self._merged(output.shape, shape)
        if node.is_a("Gather") and is_known_to_miss(node):
            raise InputError(f"{node}: an index is out of range")
        if node.is_a("Cast") and node.output.dtype == dtypes.INT64 and contents.exact(node.output) is None:
            _follow_floats(node.output)
        if len(node.outputs) == 1 and node.output not in g.roots and contents.integers(node.output) is not None:
            return g.constant(node.output.known, node.output.dtype)
        return None

    def _merged(self, found: Sequence[Dim] | None, before: Sequence[Dim] | None) -> tuple[Dim, ...] | None:
        if found is None or before is None or len(found) != len(before):
            found = before = before if found is None else found
        if found is None or before is None:
            return None
        merged = []
        for new, old in zip(found, before, strict=True):
            if sizes.is_exact(new) and type(old) is Symbol:
                self._named.setdefault(old, new)
            merged.append(_settled(new if sizes.is_exact(new) else self._named.get(old, old)))
        return tuple(merged)

    def _inlined(self, node: Node, branch: str) -> Results:
        g, body = node.builder, node.bodies[branch]
        stand_ins: dict[Value, Value] = {}
        for inner in body.nodes:
            inner.substitute(stand_ins)
            if (results := self._visit(inner)) is None:
                g.append(inner)
            else:
                stand_ins.update(zip(inner.outputs, [results] if isinstance(results, Value) else results, strict=True))
        results = [stand_ins.get(value, value) for value in body.outputs]
        for output, result in zip(node.outputs, results, strict=True):
            output.shape, output.known = result.shape, result.known
        return results


def _follow_floats(value: Value) -> None:
    """Older exports scale sizes as floats, and cast them back."""
    if (found := host_values.recipe(value)) is not None:
        first = found.array(sizes.hint)
        entries = [
            sizes.computed(lambda *given, at=at: int(found.at(given).flat[at]), *found.sizes, key=(value, at))
            for at in range(first.size)
        ]
        value.known = np.array(entries, object).reshape(first.shape)


def _measure(node: Node) -> None:
    """Sizes without a rule become what inference gives for the numbers of each batch."""
    given = [value for value in node.inputs if value is not None]
    if node.operator is not None or not node.traits.is_pure or not all(map(has_shape, given)):
        return
    recipes = {value: host_values.recipe(value) for i in node.traits.sizing if (value := node.optional(i)) is not None}
    in_contents = (size for each in recipes.values() if each is not None for size in each.sizes)
    formulas = host_values.formulas_in([*(size for value in given for size in shape_of(value)), *in_contents])
    inputs = [value if value is None else (value.dtype, shape_of(value), recipes.get(value)) for value in node.inputs]
    opset, key, attributes, count = node.builder.opsets[""], node.key, node.attributes, len(node.outputs)

    @lru_cache(1)
    def shapes(*values: int) -> list[Any]:
        g, evaluate = Graph(opset), host_values.lookup(formulas, values)

        def operand(dtype: Any, shape: list[Exact], recipe: host_values.Recipe | None) -> Value:
            return g.constant(recipe.array(evaluate)) if recipe else Value(g, dtype, tuple(map(evaluate, shape)))

        twin = g.node(
            key[1], [each and operand(*each) for each in inputs], attributes, count, domain=key[0], strict=False
        )
        return [output.shape for output in twin.outputs]

    def size_of(output: int, axis: int) -> Callable[..., int]:
        def measured(*values: int) -> int:
            if not sizes.are_exact(shape := shapes(*values)[output]):
                raise ValueError("the batch does not fit")
            return shape[axis]

        return measured

    for index, (output, shape) in enumerate(zip(node.outputs, shapes(*map(sizes.hint, formulas)), strict=True)):
        if sizes.are_exact(shape):
            found = (
                output.shape if output.shape is not None and len(output.shape) == len(shape) else [None] * len(shape)
            )
            output.shape = tuple(
                size if sizes.is_exact(size) else sizes.computed(size_of(index, axis), *formulas, key=(output, axis))
                for axis, size in enumerate(found)
            )
