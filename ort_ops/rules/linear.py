"""Matrix products and determinants."""

from ort_ops.ir import Gradients, Node, Value, idioms, rule
from ort_ops.ir.idioms import reshape_like, shape_of, size_of, swap_last_axes
from ort_ops.ops.sum_to_shape import unbroadcast


def _at_least_matrix(x: Value, vector_is_row: bool) -> Value:
    if x.rank is not None and x.rank > 1:
        return x
    missing = idioms.repeated(1, x.builder.Max(2 - idioms.rank_of(x), 0))
    return x.reshape(missing, shape_of(x)) if vector_is_row else x.reshape(shape_of(x), missing)


def _rows(x: Value) -> Value:
    return x if x.rank == 2 else x.builder.Flatten(x, axis=-1)


@rule("MatMul")
def matmul(node: Node, dy: Value) -> Gradients:
    g, a, b = node.builder, node.input(0), node.input(1)
    if b.rank == 2:
        # A weight matrix: one product over all rows, rather than one per batch entry and a sum.
        return [dy @ b.transpose(1, 0), lambda: _rows(a).transpose(1, 0) @ _rows(dy)]
    left, right = _at_least_matrix(a, vector_is_row=True), _at_least_matrix(b, vector_is_row=False)
    if left is not a or right is not b:
        batch_rank = g.Max(idioms.rank_of(left), idioms.rank_of(right)) - 2
        dy = dy.reshape(shape_of(dy)[:batch_rank], size_of(left, -2), size_of(right, -1))
    return [
        lambda: reshape_like(unbroadcast(dy @ swap_last_axes(right), left), a),
        lambda: reshape_like(unbroadcast(swap_last_axes(left) @ dy, right), b),
    ]


@rule("Gemm")
def gemm(node: Node, dy: Value) -> Gradients:
    g, a, b = node.builder, node.input(0), node.input(1)
    flip_a, flip_b, alpha, beta = map(node.attribute, ("transA", "transB", "alpha", "beta"))

    def product(left: Value, right: Value, flip_left: bool, flip_right: bool) -> Value:
        return g.Gemm(left, right, transA=int(flip_left), transB=int(flip_right), alpha=alpha)

    def d_c() -> Value:
        total = unbroadcast(dy, node.input(2))
        return total if beta == 1 else total * beta

    return [
        product(b, dy, flip_b, True) if flip_a else product(dy, b, False, not flip_b),
        product(dy, a, True, flip_a) if flip_b else product(a, dy, not flip_a, False),
        d_c,
    ]


@rule("Det")
def det(node: Node, dy: Value) -> Gradients:
    """The cofactors, each as a determinant with one row replaced: right for singular matrices too."""
    g, x = node.builder, node.input(0)
    index = idioms.arange(size_of(x, -1))
    on_diagonal = index[:, None].equal(index)
    replaced = g.Where(on_diagonal[:, None, :, None], on_diagonal.astype(x)[:, None, :], x[..., None, None, :, :])
    return [g.Det(replaced) * dy[..., None, None]]
