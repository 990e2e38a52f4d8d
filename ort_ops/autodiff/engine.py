"""Reverse-mode differentiation of a list of nodes."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

from ort_ops.autodiff import function_bodies
from ort_ops.errors import Error, GradientError
from ort_ops.ir import INTERNAL_DOMAIN, Node, Value, dims, dtypes, handled, idioms
from ort_ops.ir.table import EXPANSIONS, OPERATORS, RULES, Gradients, Kind, Rule

# Their integer outputs stand for real numbers, so stopping there would lose gradient without a word.
_QUANTISERS = {"QuantizeLinear", "DynamicQuantizeLinear"}
_MOST_REPEATS = 3
DETACHED = "ort_ops.detached"  # node metadata: its output counts as a constant


class Blocked(GradientError):
    """Lists every node that a gradient must pass through and cannot."""

    def __init__(self, problems: Sequence[str], by_quantisation: bool = False) -> None:
        self.problems, self.by_quantisation = list(dict.fromkeys(problems)), by_quantisation
        super().__init__(
            f"Cannot differentiate through {len(self.problems)} node{'s' * (len(self.problems) > 1)}:\n"
            + "".join(f"  {line}\n" for line in self.summary)
            + "Freeze the weights that come before them (leave those out of `wrt`, or name them in `frozen`), "
            "or add a rule with @ort_ops.rule(op_type, domain)."
        )

    @property
    def summary(self) -> list[str]:
        """The problems, with a cause that many layers share given once."""
        by_cause: dict[str, list[str]] = {}
        for problem in self.problems:
            by_cause.setdefault(re.sub(r"^(\w+) '.*?': ", r"\1: ", problem), []).append(problem)
        return [
            line
            for alike in by_cause.values()
            for line in (alike if len(alike) <= _MOST_REPEATS else [f"{alike[0]} (and {len(alike) - 1} more alike)"])
        ]


class _Quantised(GradientError):
    by_quantisation = True


def crosses_rounding() -> bool:
    """Whether the user has a rule for QuantizeLinear. Its integers then have a gradient, as if they were float32."""
    return ("", "QuantizeLinear") in RULES


def dependents(nodes: Sequence[Node], sources: Iterable[Value]) -> set[Value | None]:
    """The sources, and every value that varies continuously with one of them."""
    active: set[Value | None] = set(sources)
    for node in nodes:
        if active.isdisjoint(node.reads) or DETACHED in node.metadata:
            continue
        quantised = node.op_type in _QUANTISERS or (
            node.traits.kind is not Kind.SIZE
            and any(v in active and dtypes.is_exact(v.dtype) for v in node.reads if v is not None)
        )
        active.update(output for output in node.outputs if quantised or not dtypes.is_exact(output.dtype))
    return active


def backward(nodes: Sequence[Node], seeds: Iterable[tuple[Value, Value | None]], wrt: Sequence[Value]) -> list[Any]:
    """Add nodes that carry the seeds' gradients back to `wrt`. A gradient that is zero comes as None."""
    nodes, active = list(nodes), dependents(nodes, wrt)
    terms: dict[Value, list[Value]] = {}
    problems: list[str] = []
    by_quantisation = False

    def total(value: Value) -> Value | None:
        if len(terms.get(value, ())) > 1:
            terms[value] = [_describe(add_all(terms[value]), value)]
        return terms[value][0] if value in terms else None

    for value, seed in seeds:
        if seed is not None and value in active:
            terms.setdefault(value, []).append(seed)
    for node in reversed(nodes):
        if not any(output in terms for output in node.outputs):
            continue
        operands = [*node.inputs, *node.captured]
        wanted = [value in active for value in operands]
        if not any(wanted):
            continue
        try:
            gradients = _apply_rule(node, [total(output) for output in node.outputs], operands, wanted)
        except Error as error:
            if isinstance(error, GradientError):
                problems += error.problems if isinstance(error, Blocked) else [f"{node}: {error}"]
                by_quantisation |= isinstance(error, Blocked | _Quantised) and error.by_quantisation
            elif not problems:  # after a problem, the stand-ins below may be what it stumbled on
                raise GradientError(f"The gradient of {node} could not be built. {error}") from error
            gradients = [value if want else None for value, want in zip(operands, wanted, strict=True)]
        for operand, gradient in zip(operands, gradients, strict=True):
            if operand is not None and gradient is not None:
                terms.setdefault(operand, []).append(gradient)
    if problems:
        raise Blocked(problems[::-1], by_quantisation)
    return [total(value) for value in wrt]


def add_all(terms: Sequence[Value]) -> Value:
    """The sum of one value's gradients. Half types accumulate in float32."""
    if terms[0].dtype == dtypes.DataType.BFLOAT16 or len(terms) > 2:
        add_up = OPERATORS[INTERNAL_DOMAIN, "AddUp"]
        if terms[0].dtype in dtypes.HALVES and 1 < len(terms) <= len(add_up.inputs):
            return add_up(*terms)[0]
        return reduce(Value.__add__, map(idioms.widen, terms)).astype(terms[0])
    return reduce(Value.__add__, terms)


def through(
    function: Callable[..., Sequence[Value | None]],
    operands: Sequence[Value | None],
    gradients: Sequence[Value | None],
    wanted: Sequence[bool],
) -> list[Value | None]:
    """The operands' gradients through a function that builds nodes. What they need of it is recomputed."""
    g = next(value.builder for value in operands if value is not None)
    # Copies keep two uses of one value apart.
    copies = [
        g.node("Identity", [value]).output if want else value for value, want in zip(operands, wanted, strict=True)
    ]
    start = len(g.nodes)
    results = function(*copies)
    seeds = [(result, seed) for result, seed in zip(results, gradients, strict=False) if result is not None]
    found = iter(backward(g.nodes[start:], seeds, [copy for copy, want in zip(copies, wanted, strict=True) if want]))  # type: ignore[misc]
    return [next(found) if want else None for want in wanted]


def through_expansion(expand: Callable[[Node], Sequence[Any]], node: Node, *gradients: Value | None) -> Gradients:
    def spelled_out(*inputs: Value | None) -> Sequence[Value | None]:
        return expand(node.with_inputs(inputs))

    return through(spelled_out, node.reads, gradients, node.wanted)


def find_rule(node: Node) -> Rule | None:
    if node.key in RULES:
        return RULES[node.key]
    handled.refuse_unhandled(node)
    expand = node.operator.expand if node.operator else EXPANSIONS.get(node.key) or function_bodies.find(node)
    return None if expand is None else partial(through_expansion, expand)


def _apply_rule(node: Node, gradients: list[Any], operands: list[Any], wanted: list[bool]) -> list[Value | None]:
    rule = find_rule(node)
    if rule is None:
        raise GradientError(f"no gradient rule for {node.domain + '::' if node.domain else ''}{node.op_type}")
    is_quantised = any(want and dtypes.is_exact(value.dtype) for value, want in zip(operands, wanted, strict=True))
    if is_quantised and not (crosses_rounding() and (node.is_a("DequantizeLinear") or node.traits.kind is Kind.VIEW)):
        raise _Quantised("its input is a quantised activation, which has no gradient; use the float model")
    node.wanted, node.builder.layer = wanted, node.layer
    results = rule(node, *gradients)
    if results is NotImplemented and node.operator is not None:
        results = through_expansion(node.operator.expand, node, *gradients)
    if not isinstance(results, list | tuple):
        raise GradientError(f"its rule returned {type(results).__name__}, but must return a list, one entry per input")
    checked: list[Value | None] = []
    for index, (value, want) in enumerate(zip(operands, wanted, strict=True)):
        if want and index >= len(results):
            raise GradientError(f"its rule gives no gradient for input {index}")
        result = results[index] if want else None
        result = result() if callable(result) else result
        checked.append(None if result is None else _checked(result, value, index))
    return checked


def _checked(gradient: Value, value: Value, index: int) -> Value:
    if not isinstance(gradient, Value):
        raise GradientError(f"its rule gives a {type(gradient).__name__} for input {index}, not a graph value")
    if dtypes.is_exact(value.dtype):
        gradient, value = gradient.astype(dtypes.FLOAT), Value(value.builder, dtypes.FLOAT, value.shape)
    wrong_type = None not in (gradient.dtype, value.dtype) and gradient.dtype != value.dtype
    if wrong_type or dims.shapes_differ(gradient.shape, value.shape):
        raise GradientError(
            f"its rule gives {dtypes.show(gradient.dtype)}{dims.show(gradient.shape)} for input {index}, "
            f"which is {dtypes.show(value.dtype)}{dims.show(value.shape)}"
        )
    return _describe(gradient, value)


def _describe(gradient: Value, value: Value) -> Value:
    """A gradient has its value's type and shape, which is often more than inference can tell."""
    if value.shape is None or (gradient.shape == value.shape and gradient.dtype is not None):
        return gradient
    copy = gradient.builder.node("Identity", [gradient]).output
    copy.dtype, copy.shape = gradient.dtype or value.dtype, value.shape
    return copy
