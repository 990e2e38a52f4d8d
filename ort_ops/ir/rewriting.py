"""The driver of all rewrites, and patterns: a formula, a check and what to build instead."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from inspect import signature

from ort_ops.errors import GradientError, InputError
from ort_ops.ir import formulas
from ort_ops.ir.formulas import Formula
from ort_ops.ir.graph import Graph, Remark
from ort_ops.ir.value import Body, Node, Value

Results = Value | Sequence[Value] | None
# Is offered a node. It may add nodes that compute the same outputs, and return those.
Rewriter = Callable[[Node], Results]


def rewrite(g: Graph, rewriter: Rewriter, in_bodies: bool = False) -> None:
    """Offer each node of the main graph in turn, then remove what the roots no longer need."""
    count = len(g.nodes)
    # The graph reuses constants, so a new node may read one that stood further down.
    nodes, g.nodes = sorted(g.nodes, key=lambda node: node.op_type != "Constant"), []
    if _sweep(g, nodes, rewriter, in_bodies) or len(g.nodes) != count:
        eliminate_dead_code(g)


def _sweep(g: Graph, nodes: Sequence[Node], rewriter: Rewriter, in_bodies: bool) -> bool:
    has_changed = False
    for node in nodes:
        g.layer = node.layer
        if in_bodies and node.bodies:
            node.unlink()
            for name, body in node.bodies.items():
                with g.scope() as inner:
                    has_changed |= _sweep(g, body.nodes, rewriter, in_bodies)
                node.bodies[name] = Body(body.inputs, inner, body.outputs)
            g.append(node)
        elif (results := rewriter(node)) is None:
            g.nodes.append(node)
        else:
            node.unlink()
            g.replace_all_uses(
                dict(zip(node.outputs, [results] if isinstance(results, Value) else results, strict=False))
            )
            has_changed = True
    return has_changed


def eliminate_dead_code(g: Graph) -> None:
    """Remove the nodes that no root needs. Constants stay for reuse, and are left out of a model."""
    live = []
    for node in reversed(g.nodes):
        if node.op_type == "Constant" or any(output.uses or output in g.roots for output in node.outputs):
            live.append(node)
        else:
            node.unlink()
    g.nodes = live[::-1]


class Miss(Exception):
    """Says why nodes that fit a pattern's formula cannot be replaced. `ort-ops check` shows it."""


@dataclass(frozen=True)
class Pattern:
    name: str
    formula: Formula
    build: Callable[..., Results]
    takes: Sequence[str]

    def __call__(self, node: Node) -> Results:
        for bound in self.formula.match(node.output, {"node": node}):
            try:
                if (results := self.build(*(bound.get(name) for name in self.takes))) is not None:
                    return results
            except (Miss, GradientError, InputError) as miss:  # the last two, if our operator refuses the operands
                node.builder.remarks.setdefault(node, Remark(f"{self.name}: {miss}", is_miss=True))
        return None


def pattern(name: str, formula: Formula | Callable[..., Formula]) -> Callable[[Callable[..., Results]], Pattern]:
    """Decorates the function that builds the stand-in for a formula.

    It takes any of the formula's variables and named nodes, and `node`, the last. It raises Miss where a user may
    expect a match, and returns None where the nodes are just something else.
    """
    found = formula if isinstance(formula, Formula) else formulas.formula(formula)
    return lambda build: Pattern(name, found, build, list(signature(build).parameters))


def first_of(*patterns: Pattern) -> Rewriter:
    """Takes the first pattern that matches a node."""
    candidates = defaultdict(list)
    for each in patterns:
        for key in each.formula.keys:
            candidates[key].append(each)

    def rewriter(node: Node) -> Results:
        for each in candidates.get(node.key, ()):
            if (results := each(node)) is not None:
                return results
        return None

    return rewriter
