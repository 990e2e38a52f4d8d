"""Products with a matrix, and the bias and reshapes around them, as Linear; products of stacks as BatchProduct."""

from ort_ops.ir import Miss, Node, Results, Value, dtypes, idioms, made_by, only_reader, pattern
from ort_ops.ir.formulas import op, ours
from ort_ops.ops.batch_product import BATCH_PRODUCT
from ort_ops.ops.linear import LINEAR, rebuilt


def _is_bias(value: Value, y: Value) -> bool:
    """Whether adding it gives each column of `y` one number, and leaves the shape alone."""
    if not value.shape or not y.shape or len(value.shape) > len(y.shape):
        return False
    return isinstance(y.shape[-1], int) and value.shape == (*[1] * (len(value.shape) - 1), y.shape[-1])


def _as_bias(value: Value | None) -> Value | None:
    return value if value is None or value.rank == 1 else value.reshape(-1)


@pattern("Linear", lambda x, weight: op["MatMul", "Gemm"](x, weight))
def product(node: Node, x: Value, weight: Value) -> Results:
    if weight.rank != 2 or x.dtype not in dtypes.FLOATS:
        return None
    if not x.rank:
        raise Miss("the rank of its input is unknown")
    if node.op_type == "Gemm" and (node.attribute("transA") or node.attribute("alpha") != 1):
        raise Miss("it has transA or alpha")
    bias, transposed = node.optional(2), bool(node.attribute("transB"))
    if bias is not None and not (node.attribute("beta") == 1 and _is_bias(bias, node.output)):
        raise Miss("what it adds is not one number for each column")
    while (turn := made_by(weight, "Transpose")) and turn.attribute("perm") in (None, [1, 0]):
        weight, transposed = turn.input(0), not transposed
    return LINEAR(x, weight, _as_bias(bias), name=node.name, transposed=int(transposed))


@pattern("the bias of Linear", lambda b: ours.Linear(padding=0).named("linear") + b)
def bias(node: Node, linear: Node, b: Value) -> Results:
    if linear.optional(2) is not None or not _is_bias(b, linear.output):
        return None
    if only_reader(linear.output) is not node:
        raise Miss("another node reads the product without it")
    return rebuilt(linear, bias=_as_bias(b))


_PLAIN = ours.Linear(padding=0).where(lambda node: node.optional(3) is None)


@pattern("a sum of products", _PLAIN.named("first") + _PLAIN.named("second"))
def sum_of_products(node: Node, first: Node, second: Node) -> Results:
    """As of a layer and its adapter. The deeper product takes the other as its addend, which its work then hides."""
    shapes, depths = zip(
        *((each.output.shape, (each.input(0).shape or [None])[-1]) for each in (first, second)), strict=True
    )
    if shapes[0] is None or shapes[0] != shapes[1] or not all(isinstance(depth, int) for depth in depths):
        return None
    is_private = all(only_reader(each.output) is node for each in (first, second))
    return rebuilt(first, addend=second.output) if is_private and depths[0] >= depths[1] else None


@pattern("Linear", lambda x: op.Reshape(ours.Linear(op["Reshape", "Flatten"](x).named("flatten")).named("linear")))
def flattened_rows(node: Node, x: Value, flatten: Node, linear: Node) -> Results:
    """Rows are flattened for a Gemm, and restored after it."""
    if linear.optional(3) is not None or only_reader(linear.output) is not node:
        return None
    before, flat, y, after = (each.shape for each in (x, flatten.output, linear.output, node.output))
    if not (before and flat and y and after) or before[-1] != flat[-1] or after != (*before[:-1], y[-1]):
        return None
    return rebuilt(linear, x=x)


def _untransposed(x: Value) -> tuple[Value, int]:
    """What a factor is stored as, and whether that is transposed."""
    rank, turn = idioms.static_rank(x), made_by(x, "Transpose")
    is_swap = turn is not None and turn.attribute("perm") == [*range(rank - 2), rank - 1, rank - 2]
    return (turn.input(0), 1) if turn and is_swap else (x, 0)


@pattern("a stack of products", lambda a, b: op.MatMul(a, b))
def stacked_product(node: Node, a: Value, b: Value) -> Results:
    if a.dtype not in dtypes.FLOATS or not a.shape or not b.shape or len(a.shape) < 3 or len(b.shape) < 3:
        return None
    if a.rank != b.rank or any(m != n and 1 in (m, n) for m, n in zip(a.shape[:-2], b.shape[:-2], strict=True)):
        raise Miss("one factor is broadcast")
    (left, transposed_a), (right, transposed_b) = _untransposed(a), _untransposed(b)
    if a.shape[:-2] != b.shape[:-2]:  # nearly always equal when the batch comes, and then this is nothing
        left, right = (
            x.builder.Expand(x, x.builder.vector(idioms.shape_of(y, 0, -2), 1, 1))
            for x, y in ((left, right), (right, left))
        )
    return BATCH_PRODUCT(left, right, name=node.name, transposed_a=transposed_a, transposed_b=transposed_b)
