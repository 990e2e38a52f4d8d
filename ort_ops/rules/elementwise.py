"""Functions of one tensor, element by element. At a kink the slope is PyTorch's."""

import math
from collections.abc import Callable

from ort_ops.ir import Gradients, Graph, Node, Value, rule
from ort_ops.ir.idioms import masked, widen

# The gradient of the input x, from the output y and its gradient dy.
Formula = Callable[[Graph, Value, Value, Value], Value]


def _sigmoid_weighted(gate: Value, argument: Value) -> Value:
    """The slope of x * sigmoid(a x), from the gate and a x."""
    return gate * (1 + argument * (1 - gate))


def _mish(g: Graph, x: Value, y: Value, dy: Value) -> Value:
    gate = g.Tanh(g.Softplus(x))
    return dy * (gate + x * g.Sigmoid(x) * (1 - gate * gate))


_FORMULAS: dict[str, Formula] = {
    "Abs": lambda g, x, y, dy: dy * g.Sign(x),
    "Acos": lambda g, x, y, dy: -dy / g.Sqrt((1 - x) * (1 + x)),
    "Acosh": lambda g, x, y, dy: dy / (g.Sqrt(x - 1) * g.Sqrt(x + 1)),
    "Asin": lambda g, x, y, dy: dy / g.Sqrt((1 - x) * (1 + x)),
    "Asinh": lambda g, x, y, dy: dy / g.Sqrt(x * x + 1),
    "Atan": lambda g, x, y, dy: dy / (x * x + 1),
    "Atanh": lambda g, x, y, dy: dy / ((1 - x) * (1 + x)),
    "Cos": lambda g, x, y, dy: -dy * g.Sin(x),
    "Cosh": lambda g, x, y, dy: dy * g.Sinh(x),
    "Erf": lambda g, x, y, dy: dy * g.Exp(-(x * x)) * (2 / math.sqrt(math.pi)),
    "Exp": lambda g, x, y, dy: dy * y,
    "Expm1": lambda g, x, y, dy: dy * g.Exp(x),
    "HardSwish": lambda g, x, y, dy: g.Where(x <= -3, 0, g.Where(x < 3, dy * (x / 3 + 0.5), dy)),
    "Log": lambda g, x, y, dy: dy / x,
    "Log1p": lambda g, x, y, dy: dy / (1 + x),
    "Mish": _mish,
    "Neg": lambda g, x, y, dy: -dy,
    "Reciprocal": lambda g, x, y, dy: -dy * y * y,
    "Relu": lambda g, x, y, dy: g.Where(y <= 0, 0, dy),
    "Sigmoid": lambda g, x, y, dy: dy * y * (1 - y),
    "Sin": lambda g, x, y, dy: dy * g.Cos(x),
    "Sinh": lambda g, x, y, dy: dy * g.Cosh(x),
    "Softplus": lambda g, x, y, dy: dy * g.Sigmoid(x),
    "Softsign": lambda g, x, y, dy: dy / (1 + abs(x)) / (1 + abs(x)),
    "Sqrt": lambda g, x, y, dy: dy / (y * 2),
    "Tan": lambda g, x, y, dy: dy * (1 + y * y),
    "Tanh": lambda g, x, y, dy: dy * (1 - y * y),
}


def by_formula(node: Node, dy: Value) -> Gradients:
    return [_FORMULAS[node.op_type](node.builder, node.input(0), node.output, dy)]


def flat(node: Node, *_: Value) -> Gradients:
    """Steps, and operators that read only a shape or a type or that draw samples."""
    return [None] * len(node.inputs)


for _op_type in _FORMULAS:
    rule(_op_type)(by_formula)
for _op_type in "Bernoulli Ceil EyeLike Floor Hardmax RandomNormalLike RandomUniformLike Round Sign".split():
    rule(_op_type)(flat)


@rule("LeakyRelu")
def leaky_relu(node: Node, dy: Value) -> Gradients:
    return [node.builder.Where(node.input(0) > 0, dy, dy * node.attribute("alpha"))]


@rule("ThresholdedRelu")
def thresholded_relu(node: Node, dy: Value) -> Gradients:
    return [masked(dy, node.input(0) > node.attribute("alpha"))]


@rule("Shrink")
def shrink(node: Node, dy: Value) -> Gradients:
    x, threshold = node.input(0), node.attribute("lambd")
    return [masked(dy, (x < -threshold) | (x > threshold))]


@rule("HardSigmoid")
def hard_sigmoid(node: Node, dy: Value) -> Gradients:
    return [masked(dy * node.attribute("alpha"), (node.output > 0) & (node.output < 1))]


@rule("Elu")
@rule("Selu")
@rule("Celu")
def exponential_linear(node: Node, dy: Value) -> Gradients:
    g, x, alpha = node.builder, node.input(0), node.attribute("alpha")
    negative = g.Where(x > 0, 0, x)
    slope = g.Exp(negative / alpha) if node.op_type == "Celu" else g.Exp(negative) * alpha
    scaled = dy * node.attribute("gamma") if node.op_type == "Selu" else dy
    return [g.Where(x > 0, scaled, scaled * slope)]


@rule("Swish")
def swish(node: Node, dy: Value) -> Gradients:
    argument = node.input(0) * node.attribute("alpha")
    return [dy * _sigmoid_weighted(node.builder.Sigmoid(argument), argument)]


@rule("Gelu")
def gelu(node: Node, dy: Value) -> Gradients:
    g, x = node.builder, widen(node.input(0))
    if node.attribute("approximate") == "tanh":
        scale = math.sqrt(2 / math.pi)
        gate = g.Tanh(x * (x * x * (0.044715 * scale) + scale))
        slope = (1 + gate + x * (1 - gate * gate) * (x * x * (3 * 0.044715 * scale) + scale)) * 0.5
    else:
        slope = (g.Erf(x * math.sqrt(0.5)) + 1) * 0.5 + x * g.Exp(x * x * -0.5) / math.sqrt(2 * math.pi)
    return [dy * slope.astype(dy)]
