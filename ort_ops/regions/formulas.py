"""Each element-wise operator, as a function of terms."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from ort_ops.ir import INTERNAL_DOMAIN, Node, contents, dtypes
from ort_ops.ir.table import Key
from ort_ops.ops.activation import BELL_HEIGHT, GATES
from ort_ops.regions.terms import Term, apply, cast, where

Formula = Callable[..., Term]  # takes the node, and a term for each input (None where omitted)


def _function(name: str) -> Formula:
    return partial(apply, name)


exp, log, sqrt, tanh, sigmoid = (_function(name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid"))
absolute, equal, maximum, minimum = (_function(name) for name in ("absolute", "equal", "maximum", "minimum"))


def _softplus(x: Term) -> Term:
    small = exp(-absolute(x))
    total = small + 1  # what this rounds away, the quotient puts back
    return maximum(x, 0) + where(equal(total, 1), small, log(total) * small / (total - 1))


def _power(node: Node, x: Term, exponent: Term) -> Term:
    exponent = cast(exponent, x.dtype)
    simple = {1: lambda: x, 2: lambda: x * x, 3: lambda: x * x * x, -1: lambda: 1 / x, 0.5: lambda: sqrt(x)}
    found = simple.get(float(exponent.data)) if exponent.op == "constant" else None
    return found() if found else apply("power", x, exponent)


def _clip(node: Node, x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    raised = x if low is None else where(x < low, low, x)
    return raised if high is None else where(raised > high, high, raised)


def _mean(node: Node, *operands: Term) -> Term:
    return reduce(Term.__add__, operands) / len(operands)


def _ramp(x: Term) -> Term:
    return minimum(maximum(x, 0), 1)


def _bell(x: Term) -> Term:
    return exp(x * x * -0.5)


def _activation(function: str, x: Term) -> Term:
    if function == "relu":
        return where(x <= 0, 0, x)
    if function == "gelu":
        return x * apply("normal_distribution", x, _bell(x))
    linear, cubic = GATES[function]
    return x * sigmoid(x * (x * x * cubic + linear if cubic else linear))


def _activation_gradient(node: Node, d_y: Term, x: Term) -> Term:
    if (function := node.attribute("function")) == "relu":
        return where(x <= 0, 0, d_y)
    if function == "gelu":
        return d_y * (apply("normal_distribution", x, bell := _bell(x)) + x * bell * BELL_HEIGHT)
    linear, cubic = GATES[function]
    gate = sigmoid(x * (x * x * cubic + linear if cubic else linear))
    return d_y * gate * ((1 - gate) * x * (x * x * (3 * cubic) + linear if cubic else linear) + 1)


def _infinite(node: Node, x: Term) -> Term:
    above, below = (
        equal(x, sign * math.inf if node.attribute(f"detect_{side}") else math.nan)
        for sign, side in ((1, "positive"), (-1, "negative"))
    )
    return apply("or", above, below)


def _named(name: str) -> Formula:
    return lambda node, *operands: apply(name, *operands)


def _folded(name: str) -> Formula:
    return lambda node, *operands: reduce(partial(apply, name), [each for each in operands if each is not None])


_OF_ANY_NUMBER: dict[str, Formula] = {
    "Abs": _named("absolute"),
    "Add": _named("add"),
    "Clip": _clip,
    "Div": _named("divide"),
    "Greater": lambda node, a, b: b < a,
    "GreaterOrEqual": lambda node, a, b: b <= a,
    "Less": _named("less"),
    "LessOrEqual": _named("less_equal"),
    "Max": _folded("maximum"),
    "Min": _folded("minimum"),
    "Mod": _named("mod"),
    "Mul": _named("multiply"),
    "Neg": _named("negative"),
    "Relu": lambda node, x: _activation("relu", x),
    "Sign": lambda node, x: where(x > 0, 1, where(x < 0, -1, x)),
    "Sub": _named("subtract"),
    "Sum": _folded("add"),
}
_OF_ANYTHING: dict[str, Formula] = {
    "And": _named("and"),
    "Cast": lambda node, x: x,
    "Equal": _named("equal"),
    "Not": _named("not"),
    "Or": _named("or"),
    "Where": lambda node, condition, a, b: where(condition, a, b),
    "Xor": lambda node, a, b: ~equal(a, b),
}
_OF_FLOATS: dict[str, Formula] = {
    "Ceil": lambda node, x: -apply("floor", -x),
    "Celu": lambda node, x: where(x > 0, x, (exp(x / node.attribute("alpha")) - 1) * node.attribute("alpha")),
    "Elu": lambda node, x: where(x > 0, x, (exp(x) - 1) * node.attribute("alpha")),
    "Gelu": lambda node, x: _activation("gelu_tanh" if node.attribute("approximate") == "tanh" else "gelu", x),
    "HardSigmoid": lambda node, x: _ramp(x * node.attribute("alpha") + node.attribute("beta")),
    "HardSwish": lambda node, x: x * _ramp(x * (1 / 6) + 0.5),
    "IsInf": _infinite,
    "IsNaN": lambda node, x: ~equal(x, x),
    "LeakyRelu": lambda node, x: where(x < 0, x * node.attribute("alpha"), x),
    "Mean": _mean,
    "Mish": lambda node, x: x * tanh(_softplus(x)),
    "Pow": _power,
    "PRelu": lambda node, x, slope: where(x < 0, x * slope, x),
    "Reciprocal": lambda node, x: 1 / x,
    "Round": _named("rint"),
    "Selu": lambda node, x: where(x > 0, x, (exp(x) - 1) * node.attribute("alpha")) * node.attribute("gamma"),
    "Softplus": lambda node, x: _softplus(x),
    "Softsign": lambda node, x: x / (absolute(x) + 1),
    "Swish": lambda node, x: x * sigmoid(x * node.attribute("alpha")),
    "ThresholdedRelu": lambda node, x: where(x > node.attribute("alpha"), x, 0),
}
_OF_FLOATS |= {name: _named(name.lower()) for name in "Cos Erf Exp Floor Log Sigmoid Sin Sqrt Tanh".split()}
_OURS: dict[str, Formula] = {
    "Activation": lambda node, x: _activation(node.attribute("function"), x),
    "ActivationGrad": _activation_gradient,
    "AddUp": _folded("add"),
}
FORMULAS: dict[Key, Formula] = {
    **{("", name): each for name, each in (_OF_ANY_NUMBER | _OF_ANYTHING | _OF_FLOATS).items()},
    **{(INTERNAL_DOMAIN, name): each for name, each in _OURS.items()},
}
# These cost about what a load does. The others are worth computing once, rather than for each copy of a broadcast.
CHEAP = frozenset("Abs Add And Cast Equal Greater GreaterOrEqual Less LessOrEqual Mul Neg Not Or Sub Where".split())


def has_formula(node: Node) -> bool:
    if node.key not in FORMULAS:
        return False
    if node.input(0).dtype in dtypes.FLOATS:
        return node.op_type != "Mod"
    if node.op_type in ("Div", "Mod"):  # ONNX Runtime reports a division by 0
        divisor = contents.integers(node.input(1))
        return divisor is not None and np.min(divisor, initial=1) > 0 and not node.attribute("fmod")
    return node.op_type in _OF_ANYTHING or (node.op_type in _OF_ANY_NUMBER and node.input(0).dtype != dtypes.BOOL)
