"""BatchNormalization as our channels-last operators.

ONNX Runtime's own keeps a biased running variance in training, and has no CUDA kernel for that.
"""

from collections.abc import Callable, Sequence

from ort_ops.ir import Node, Value, idioms
from ort_ops.ops.batch_norm import BATCH_NORM, BATCH_STATISTICS

Statistics = Callable[..., Sequence[Value]]  # takes and gives what BatchStatistics does
BORDER = "channels_first"  # the name of a Transpose that leaves a channels-last region


def last_order(rank: int) -> tuple[int, ...]:
    """The permutation that moves axis 1 to the end."""
    return (0, *range(2, rank), 1)


def first_order(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def to_first(x: Value) -> Value:
    """From channels last to ONNX's layout."""
    rank = idioms.static_rank(x)
    return x if rank == 2 else x.builder.Transpose(x, perm=list(first_order(rank)), name=BORDER)


def normalise_rows(node: Node, rows: Value, mean: Value, variance: Value) -> Value:
    """The node's output with channels last, from its input in that form."""
    vectors = (each.astype(idioms.widen(rows)) for each in (node.input(1), node.input(2), mean, variance))
    return BATCH_NORM(rows, *vectors, epsilon=node.attribute("epsilon"), name=node.name)[0]


def batch_norm(
    node: Node, running_mean: Value, running_var: Value, statistics: Statistics = BATCH_STATISTICS
) -> tuple[Value, Value, Value]:
    """The output from the batch's statistics, and the next running mean and unbiased variance."""
    x, rank = node.input(0), idioms.static_rank(node.input(0))
    rows = x[:, None] if rank == 1 else x.transpose(*last_order(rank))
    running = (each.astype(idioms.widen(x)) for each in (running_mean, running_var))
    mean, variance, next_mean, next_var = statistics(rows, *running, momentum=node.attribute("momentum"))
    y = normalise_rows(node, rows, mean, variance)
    output = y.reshape(-1) if rank == 1 else to_first(y)
    return output, next_mean.astype(running_mean), next_var.astype(running_var)
