"""Operators that combine several tensors element by element, with broadcasting."""

from functools import partial

from ort_ops.errors import GradientError
from ort_ops.ir import Gradients, Node, Value, dtypes, idioms, rule
from ort_ops.ir.idioms import masked
from ort_ops.ops.elementwise_mul import ELEMENTWISE_MUL_GRAD
from ort_ops.ops.sum_to_shape import unbroadcast
from ort_ops.rules.exact_outputs import with_exact_output


def _unbroadcast_each(node: Node, *gradients: Value | None) -> Gradients:
    return [
        None if gradient is None or operand is None else partial(unbroadcast, gradient, operand)
        for gradient, operand in zip(gradients, node.inputs, strict=False)
    ]


@rule("Add")
@rule("Sum")
def add(node: Node, dy: Value) -> Gradients:
    return _unbroadcast_each(node, *[dy] * len(node.inputs))


@rule("Mean")
def mean(node: Node, dy: Value) -> Gradients:
    return add(node, dy / len(node.inputs))


@rule("Sub")
def sub(node: Node, dy: Value) -> Gradients:
    return [unbroadcast(dy, node.input(0)), lambda: -unbroadcast(dy, node.input(1))]


@rule("Mul")
def mul(node: Node, dy: Value) -> Gradients:
    a, b = node.input(0), node.input(1)
    is_whole = [value.shape is not None and value.shape == dy.shape for value in (a, b)]
    if all(whole or not wanted for whole, wanted in zip(is_whole, node.wanted, strict=True)):
        return [dy * b, dy * a]
    return ELEMENTWISE_MUL_GRAD(dy, a, b, name=f"{node.name or 'Mul'}_grad")


@rule("Div")
def div(node: Node, dy: Value) -> Gradients:
    a, b = node.input(0), node.input(1)
    scaled = dy / b
    return [unbroadcast(scaled, a), lambda: -unbroadcast(scaled * node.output, b)]


@rule("Pow")
def power(node: Node, dy: Value) -> Gradients:
    """As in PyTorch, x^0 has slope 0 in x, and 0^p has slope 0 in p for p >= 0."""
    g, x, y = node.builder, node.input(0), node.output
    if dtypes.is_exact(x.dtype):
        raise GradientError("its base is an integer; cast it to a float")
    p = node.input(1).astype(x)
    # Replacing operands, rather than masking results, keeps second derivatives finite too.
    by_base = dy * (p * x ** g.Where(p.equal(0), 1, p - 1))
    flat = x.equal(0) & (p >= 0)
    by_exponent = dy * (y * g.Log(g.Where(flat, 1, x)))
    return [unbroadcast(by_base, x), lambda: unbroadcast(by_exponent, p).astype(node.input(1))]


@rule("Mod")
def mod(node: Node, dy: Value) -> Gradients:
    a, b = node.input(0), node.input(1)
    return _unbroadcast_each(node, dy, -dy * node.builder.Round((a - node.output) / b))


@rule("Max")
@rule("Min")
@with_exact_output
def extreme(node: Node, dy: Value) -> Gradients:
    """Operands that tie share the gradient equally."""
    loses = Value.__lt__ if node.op_type == "Max" else Value.__gt__
    wins = [(~loses(node.input(index), node.output)).astype(dy) for index in range(len(node.inputs))]
    share = dy / sum(wins[1:], wins[0])
    return _unbroadcast_each(node, *(share * each for each in wins))


@rule("Where")
def where(node: Node, dy: Value) -> Gradients:
    g, condition = node.builder, node.input(0)
    return _unbroadcast_each(node, None, g.Where(condition, dy, 0), g.Where(condition, 0, dy))


@rule("Clip")
def clip(node: Node, dy: Value) -> Gradients:
    """At a bound, the gradient goes to the input. Where the bounds cross, it goes to the upper one."""
    g, x, low, high = node.builder, node.input(0), node.optional(1), node.optional(2)
    raised = x if low is None else g.Max(x, low)
    under_high = dy if high is None else masked(dy, raised <= high)
    return _unbroadcast_each(
        node,
        under_high if low is None else masked(under_high, x >= low),
        None if low is None else masked(under_high, x < low),
        None if high is None else masked(dy, raised > high),
    )


@rule("PRelu")
def prelu(node: Node, dy: Value) -> Gradients:
    g, x, slope = node.builder, node.input(0), node.input(1)
    return _unbroadcast_each(node, g.Where(x > 0, dy, dy * slope), g.Where(x > 0, 0, dy * x))


@rule("Cast")
@rule("CastLike")
def cast(node: Node, dy: Value) -> Gradients:
    if node.output.dtype not in (*dtypes.FLOATS, None):
        raise GradientError(f"it quantises to {dtypes.show(node.output.dtype)}, which has no gradient")
    return [dy.astype(node.input(0)), None]


@rule("Identity")
def identity(node: Node, dy: Value) -> Gradients:
    return [dy]


@rule("Dropout")
def dropout(node: Node, dy: Value, d_mask: None = None) -> Gradients:
    g, training = node.builder, node.optional(2)
    if training is None or (training.known is not None and not training.known.item()):
        return [dy, None, None]
    kept = node.extra_output(1, dtypes.BOOL, node.output.shape)
    ratio = g.operand(0.5 if node.optional(1) is None else node.input(1), like=dy)
    scale = g.Where(training, 1 / (1 - idioms.widen(ratio)), 1)

    def d_ratio() -> Value:
        total = idioms.widen(dy * node.output).sum().astype(scale)
        return idioms.reshape_like(masked(total * scale, training), ratio).astype(ratio)

    return [masked(dy * scale.astype(dy), kept), d_ratio, None]
