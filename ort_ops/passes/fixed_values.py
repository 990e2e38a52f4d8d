"""Finds the values of a step that the shapes of its batch decide, so that they are computed once for each shape."""

from collections.abc import Sequence

import numpy as np

from ort_ops.graph import contents, dtypes, idioms
from ort_ops.graph.builder import Builder
from ort_ops.graph.registry import OPERATORS
from ort_ops.graph.value import Node, Value
from ort_ops.passes.shape_sources import content_reads
from ort_ops.passes.splice import splice

# For the standard operators known to be neither random nor of a size that depends on their data: how many of the
# first inputs are data. The contents of the others may decide sizes.
_ALL = 1 << 30
_DATA_INPUTS = {
    **dict.fromkeys("Constant ConstantOfShape Range".split(), 0),
    **dict.fromkeys(
        """CumSum Expand Pad Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze OneHot ReduceL1 ReduceL2
        ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare""".split(),
        1,
    ),
    **dict.fromkeys(
        """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization BitShift Cast
        CastLike Ceil Celu Clip Concat Conv ConvTranspose Cos Cosh DepthToSpace DequantizeLinear Div Einsum Elu Equal
        Erf Exp Flatten Floor Gather GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater
        GreaterOrEqual GridSample GroupNormalization GRU HardSigmoid HardSwish Identity InstanceNormalization IsInf
        IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LSTM MatMul Max MaxPool Mean Min Mish Mod
        Mul Neg Not Or Pow PRelu QuantizeLinear Reciprocal Relu RMSNormalization RNN RotaryEmbedding Round
        ScatterElements ScatterND Selu Shape Sigmoid Sign Sin Sinh Size Softmax Softplus Softsign SpaceToDepth Sqrt
        Sub Sum Swish Tan Tanh Transpose Where Xor""".split(),
        _ALL,
    ),
}
_CONTRIBUTED = ("MatMulNBits", "FusedMatMul", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
# What ONNX Runtime can hand to NumPy, which lacks bfloat16 and the narrower types.
_FETCHABLE = {dtypes.parse(np.dtype(code)) for code in "bool i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8".split()}
_MAY_BE_LARGE = ("ConstantOfShape", "Expand", "OneHot", "Pad", "Range", "Resize", "Tile")


def is_repeatable(node: Node) -> bool:
    """Whether running the node again is known to give the same result."""
    if node.aliased or any(value.container is not None for value in node.outputs):
        return False
    if node.domain == "com.microsoft":
        return node.op_type in _CONTRIBUTED
    return (node.domain, node.op_type) in OPERATORS if node.domain else node.op_type in _DATA_INPUTS


def _sizing_inputs(node: Node) -> Sequence[Value | None]:
    """The inputs whose contents may decide the shapes of the outputs."""
    if (operator := OPERATORS.get((node.domain, node.op_type))) is None:
        return [] if node.domain else node.inputs[_DATA_INPUTS[node.op_type] :]
    # Each inference names the sizes that it cannot tell from the inputs' shapes afresh.
    inputs, attributes = operator.arguments(node)
    first, second = (list(operator.shapes(*inputs, **attributes)) for _ in range(2))
    if first == second and all(value is None or value.shape is not None for value in inputs):
        return []
    ports = zip(inputs, operator.inputs, strict=True)
    chosen = [value for value, port in ports if operator.sized_by is None or port.name in operator.sized_by]
    return [value for value in chosen if value is not None and value.dtype not in dtypes.FLOATS]


def varying(g: Builder, nodes: Sequence[Node]) -> set[Value | None]:
    """The values whose contents may differ between two runs on inputs of the same shapes."""
    found: set[Value | None] = set(g.inputs.values())
    for node in nodes:
        if not is_repeatable(node) or not found.isdisjoint(content_reads(node)):
            found.update(node.outputs)
    return found


def obstacle(g: Builder, nodes: Sequence[Node]) -> Node | None:
    """The first node that may do other work in two runs on inputs of the same shapes."""
    changing = varying(g, nodes)
    return next((n for n in nodes if not is_repeatable(n) or not changing.isdisjoint(_sizing_inputs(n))), None)


def _is_small(value: Value) -> bool:
    return value.dtype is not None and contents.entries(value) is not None


def fixed_reads(g: Builder, nodes: Sequence[Node]) -> list[tuple[Node, int]]:
    """Each place where a small value that is computed from shapes and constants alone meets the rest of the graph.

    Holds for nodes that have no `obstacle`.
    """
    constant = {value for value in g.initializers if _is_small(value)}
    fixed: set[Value | None] = {None, *constant}
    places = []
    for node in nodes:
        is_bounded = node.op_type not in (*_MAY_BE_LARGE, "Constant") or _is_small(node.output)
        is_fetchable = all(output.dtype in _FETCHABLE for output in node.outputs)
        if not node.domain and is_bounded and is_fetchable and fixed.issuperset(content_reads(node)):
            fixed.update(node.outputs)
            if node.op_type == "Constant":
                constant.add(node.output)
        else:
            read = enumerate(node.inputs)
            places += [(node, index) for index, v in read if v is not None and v in fixed and v not in constant]
    return places


def flatten_lookups(g: Builder) -> None:
    """Turn GatherND at indices that follow from shapes, as in exported masks, into Gather.

    ONNX Runtime's GatherND talks to the host, which a CUDA graph cannot.
    """
    changing = varying(g, g.nodes)

    def replace(node: Node) -> Sequence[Value] | None:
        if node.op_type != "GatherND" or node.domain or node.attribute("batch_dims") or node.input(1) in changing:
            return None
        data, indices = node.input(0), node.input(1)
        if not dtypes.is_exact(data.dtype) or not indices.shape or indices.shape[-1] != data.rank:
            return None
        position = g.constant(0)
        for axis in range(data.rank or 0):
            size, index = idioms.scalar(idioms.size_of(data, axis)), indices[..., axis]
            position = position * size + g.Where(index < 0, index + size, index)
        return [data.reshape(-1)[position]]

    splice(g, replace)
