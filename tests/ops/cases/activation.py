from numpy import nan

from tests.ops.cases import Case, floats, normal

OP = "Activation"
X = floats([-9, -2.5, -0.5, 0, 1, 6])
UNKNOWN = "function is 'elu', but must be relu, gelu, gelu_tanh or silu."
CASES = [
    Case(OP, "relu", [floats([-1, 2, nan])], expected=[[0, 2, nan]], smooth=False),
    Case(OP, "gelu", [X], {"function": "gelu"}),
    Case(OP, "gelu_tanh", [X], {"function": "gelu_tanh"}, smooth=False),
    Case(f"{OP}Grad", "silu", [normal(6), X], {"function": "silu"}),
    Case(OP, "function", [X], {"function": "elu"}, error=UNKNOWN),
]
