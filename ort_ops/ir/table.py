"""The operator table: what each operator is, and how it is differentiated. Passes ask it, and keep no lists."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Literal, TypeVar

if TYPE_CHECKING:
    from ort_ops.ir.operator import Operator
    from ort_ops.ir.value import Node, Value

MICROSOFT = "com.microsoft"
GENERATED = "ai.ort_ops.generated"  # its nodes exist only in a session, and never in a file
Key = tuple[str, str]  # domain, operator type
# Under mixed precision an operator computes in the half type always, when its input already has it, or never.
Autocast = Literal["always", "follows", "never"]


class Kind(Enum):
    ELEMENTWISE = auto()  # each entry comes from the operands' entries in its place
    CAST = auto()  # likewise, and only the type changes
    VIEW = auto()  # the first input with other sizes and strides, as in NumPy
    SELECTION = auto()  # copies of the first input's entries
    REDUCTION = auto()  # over the axes in input 1
    ALONG_AXIS = auto()  # each line along the attribute `axis` comes from that line
    CONTRACTION = auto()  # sums of products of the first two inputs
    SIZE = auto()  # reads only its input's shape
    OTHER = auto()


@dataclass(frozen=True)
class Traits:
    """Tuples hold positions among the inputs."""

    kind: Kind = Kind.OTHER
    # The same inputs give the same outputs, whose shapes follow from the inputs' shapes and from `sizing`.
    is_pure: bool = True
    broadcasts: bool = False  # its inputs against each other; if not, an element-wise operator has one operand
    commutes: bool = False
    result: Literal["same", "bool"] | None = None  # the type of an output that has the operands' shape
    is_batched: bool = False  # entry i of the output's first axis comes from entry i of the first input's
    grows: bool = False  # the output may be far larger than the inputs
    aliases: bool = False  # ONNX Runtime may give the output the first input's memory
    autocast: Autocast = "never"
    sizing: tuple[int, ...] = ()  # read on the host, to plan the work
    settings: tuple[int, ...] = ()  # floats that configure it, and are never weights
    parameters: tuple[int, ...] = ()  # meant for a layer's weights

    @property
    def rearranges(self) -> bool:
        """Whether the output is still the first input, in another form."""
        return self.kind in (Kind.VIEW, Kind.CAST)


# One entry per input: its gradient, None for zero, or a function that builds the gradient if wanted.
# A rule may return NotImplemented, which stands for the gradient of the operator's decomposition.
Gradients = Sequence["Value | Callable[[], Value | None] | None"]
Rule = Callable[..., Gradients]
Expansion = Callable[["Node"], Sequence["Value | None"]]

# The columns. An operator's gradient is its rule's, or else that of its decomposition or expansion.
TRAITS: dict[Key, Traits] = {}
OPERATORS: dict[Key, Operator] = {}  # ours
RULES: dict[Key, Rule] = {}
EXPANSIONS: dict[Key, Expansion] = {}
UNKNOWN = Traits(is_pure=False)


def _row(op_types: str, kind: Kind = Kind.OTHER, domain: str = "", **traits: Any) -> None:
    for op_type in op_types.split():
        assert (domain, op_type) not in TRAITS, op_type
        TRAITS[domain, op_type] = Traits(kind, **traits)


_row(
    """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu
    Log Mish Neg Not Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh""",
    Kind.ELEMENTWISE,
    result="same",
)
_row("BitwiseNot IsInf IsNaN Shrink Swish ThresholdedRelu", Kind.ELEMENTWISE)
_row("Clip", Kind.ELEMENTWISE, result="same", settings=(1, 2))
_row("Add Mul", Kind.ELEMENTWISE, broadcasts=True, result="same", commutes=True)
_row("Div Max Mean Min Mod Sub Sum Where", Kind.ELEMENTWISE, broadcasts=True, result="same")
_row("And Equal Greater GreaterOrEqual Less LessOrEqual Or Xor", Kind.ELEMENTWISE, broadcasts=True, result="bool")
_row("BitShift BitwiseAnd BitwiseOr BitwiseXor", Kind.ELEMENTWISE, broadcasts=True)
_row("Pow", Kind.ELEMENTWISE, broadcasts=True, settings=(1,))
_row("PRelu", Kind.ELEMENTWISE, broadcasts=True, parameters=(1,))
_row("Cast", Kind.CAST, is_batched=True, aliases=True)
_row("CastLike", Kind.CAST, is_batched=True)

_row("Identity", Kind.VIEW, result="same", is_batched=True, aliases=True)
_row("Reshape Squeeze Unsqueeze", Kind.VIEW, aliases=True, autocast="follows", sizing=(1,))
_row("Flatten", Kind.VIEW, aliases=True, autocast="follows")
_row("Transpose", Kind.VIEW, autocast="follows")
_row("Slice", Kind.VIEW, sizing=(1, 2, 3, 4))
_row("Expand", Kind.VIEW, grows=True, sizing=(1,))
_row("Gather", Kind.SELECTION, autocast="follows")
_row("GatherElements GatherND", Kind.SELECTION)
_row("DepthToSpace GlobalMaxPool MaxPool SpaceToDepth", Kind.SELECTION, is_batched=True)
_row("Tile", Kind.SELECTION, grows=True, sizing=(1,))

_row(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""",
    Kind.REDUCTION,
    sizing=(1,),
)
_row("LogSoftmax Softmax", Kind.ALONG_AXIS, result="same")
_row("ArgMax ArgMin Hardmax LpNormalization", Kind.ALONG_AXIS)
_row("Split TopK", Kind.ALONG_AXIS, sizing=(1,))
_row("LayerNormalization RMSNormalization SimplifiedLayerNormalization", Kind.ALONG_AXIS, parameters=(1, 2))

_row("MatMul", Kind.CONTRACTION, parameters=(0, 1))
_row("Gemm", Kind.CONTRACTION, parameters=(1, 2))
_row("Conv ConvTranspose", Kind.CONTRACTION, is_batched=True, parameters=(1, 2))
_row("Shape Size", Kind.SIZE)

_row("Concat Constant Einsum GridSample ScatterElements ScatterND")
_row("AveragePool GlobalAveragePool GlobalLpPool LpPool LRN", is_batched=True)
_row("BatchNormalization InstanceNormalization", is_batched=True, parameters=(1, 2))
_row("GroupNormalization", result="same", is_batched=True, parameters=(1, 2))
_row("MeanVarianceNormalization", result="same")
_row("GRU LSTM RNN", parameters=(1, 2, 3, 7))
_row("DequantizeLinear QuantizeLinear", is_batched=True, settings=(1, 2))
_row("RotaryEmbedding", settings=(1, 2, 3))
_row("CumSum", result="same", sizing=(1,))
_row("Trilu", sizing=(1,))
_row("ConstantOfShape", grows=True, sizing=(0,))
_row("OneHot", grows=True, sizing=(1, 2), settings=(1, 2))
_row("Pad", grows=True, sizing=(1, 2, 3), settings=(2,))
_row("Range", grows=True, sizing=(0, 1, 2), settings=(0, 1, 2))
_row("Resize", grows=True, sizing=(1, 2, 3), settings=(1, 2))
_row("Dropout", is_pure=False, is_batched=True, aliases=True, settings=(1,))
_row("NonMaxSuppression", is_pure=False, settings=(3, 4))
_row("STFT", is_pure=False, settings=(2,))

_row("Receive Region Send", domain=GENERATED)
_row("FusedMatMul SkipLayerNormalization SkipSimplifiedLayerNormalization", domain=MICROSOFT)
_row("GatherBlockQuantized MatMulNBits", domain=MICROSOFT, settings=(2, 3))
# These are not known to be pure.
_row("ExpandDims", domain=MICROSOFT, is_pure=False, aliases=True)
_row("DequantizeLinear QuantizeLinear", domain=MICROSOFT, is_pure=False, settings=(1, 2))
_row("DynamicQuantizeMatMul Pad", domain=MICROSOFT, is_pure=False, settings=(2,))
_row("MatMulIntegerToFloat", domain=MICROSOFT, is_pure=False, settings=(2, 3))
_row("GroupQueryAttention", domain=MICROSOFT, is_pure=False, settings=(7, 8))
_row("Range", domain=MICROSOFT, is_pure=False, settings=(0, 1, 2))
_row("RotaryEmbedding", domain=MICROSOFT, is_pure=False, settings=(1, 2, 3))


def standard(*kinds: Kind) -> tuple[str, ...]:
    """The standard operators of these kinds."""
    return tuple(op_type for (domain, op_type), traits in TRAITS.items() if not domain and traits.kind in kinds)


_R = TypeVar("_R", bound=Rule)
_E = TypeVar("_E", bound=Expansion)


def register(operator: Operator) -> Operator:
    OPERATORS[operator.domain, operator.name] = operator
    TRAITS[operator.domain, operator.name] = Traits(autocast=operator.autocast)
    return operator


def rule(op_type: str, domain: str = "") -> Callable[[_R], _R]:
    """Register the decorated function as an operator's gradient, in place of any earlier rule.

    It is called as `function(node, dy, ...)`, with the gradient of each of the node's outputs (None
    where that is zero), and returns one gradient for each input (None for zero).
    """

    def decorate(function: _R) -> _R:
        RULES["" if domain == "ai.onnx" else domain, op_type] = function
        return function

    return decorate


def expansion(op_type: str, domain: str = "") -> Callable[[_E], _E]:
    """Register a function that spells an operator out in others. Its gradient is then theirs."""

    def decorate(function: _E) -> _E:
        EXPANSIONS[domain, op_type] = function
        return function

    return decorate
