"""AllReduce: the sum of X over the processes of a run. For one process, that is X.

It has no kernel of its own: before a step runs, `runtime/processes/buckets.py` replaces it.
"""

from ort_ops.ir import INTERNAL_DOMAIN, Gradients, Node, Port, Value, define, rule

ALL_REDUCE = define(
    "AllReduce",
    INTERNAL_DOMAIN,
    inputs=(Port("X"),),
    outputs=(Port("Sum"),),
    attributes={"can_wait": 0},  # whether it may share a bucket, since nothing reads it before all such are made
    check=lambda x, can_wait: None,
    reference=lambda x, can_wait: [x],
    decompose=lambda x, can_wait: [x.builder.Identity(x)],
    has_kernels=False,
)


@rule("AllReduce", INTERNAL_DOMAIN)
def _gradient(node: Node, d_sum: Value) -> Gradients:
    return ALL_REDUCE(d_sum)
